"""The thread pool's shared memory, as indices of 64-bit words. Each writer has its own cache line."""

THREADS, ACQUIRE, RELEASE, YIELD = range(4)  # the last three are addresses of C functions
KERNEL, FRAME, SLOTS, CHUNKS = range(16, 20)  # the current job
BUSY, DONE = 32, 48

SEATS, SEAT = 64, 16  # where the threads' own words start, and how many each has
LEFT, END, ASLEEP, LOCK, POOL, WORKER = range(6)  # chunks END - LEFT to END are unclaimed

PATIENCE = 2000  # how often an idle worker yields its core before it sleeps: about a millisecond
SPINS = 2000  # how often the caller looks for the last chunk's end before it yields
