"""Chooses how many threads a tape uses, by measuring. Results have the same bits for any number.

More threads can lose: to a core that is busy, or to cores that are slow to pass data. So now and then a few
runs try half or twice as many. The more that a trial loses by, the longer until the next.
"""

from miniflow.backends.cpu.intrinsics import peek, poke
from miniflow.jit.function import helper

# A tuner's words. A cost is time for each unit of work; SETTLED is what it was when the last trial ended.
THREADS, COST, SETTLED, WAIT, TRIAL_THREADS, TRIAL_RUNS, TRIAL_COST, UPWARDS = range(0, 64, 8)
TUNER_SIZE = 64
TUNERS_SIZE = 12 * TUNER_SIZE  # one for each factor of four in the work

SHORTEST_WAIT, LONGEST_WAIT, TRIAL = 16, 1000, 6  # runs


@helper
def tuner_for(tuners: int, work: int) -> int:
    tuner, rest = tuners, work >> 18
    while rest and tuner < tuners + TUNERS_SIZE - TUNER_SIZE:
        tuner, rest = tuner + TUNER_SIZE, rest >> 2
    return tuner


@helper
def threads_for(tuner: int, most: int) -> int:
    if not peek(tuner + THREADS):
        poke(tuner + THREADS, most)
        poke(tuner + WAIT, SHORTEST_WAIT + 8)
    return min(peek(tuner + TRIAL_THREADS) or peek(tuner + THREADS), most)


@helper
def learn(tuner: int, cost: int, most: int) -> None:
    if peek(tuner + TRIAL_THREADS):
        judge_trial(tuner, cost)
    else:
        usual, threads = peek(tuner + COST) or cost, min(peek(tuner + THREADS), most)
        if 2 * cost < usual and not peek(tuner + SETTLED):  # the first runs also pay for new memory
            usual = cost
        usual += (min(cost, 4 * usual) - usual) // 8
        poke(tuner + COST, usual)
        slowed = peek(tuner + SETTLED) and 2 * usual > 3 * peek(tuner + SETTLED)
        if poke(tuner + WAIT, min(peek(tuner + WAIT) - 1, SHORTEST_WAIT if slowed else LONGEST_WAIT)) <= 0:
            upwards = threads == 1 or (threads < most and not peek(tuner + UPWARDS))
            poke(tuner + UPWARDS, int(upwards))
            poke(tuner + TRIAL_THREADS, min(2 * threads, most) if upwards else (threads + 1) // 2)


@helper
def judge_trial(tuner: int, cost: int) -> None:
    runs, usual = peek(tuner + TRIAL_RUNS), max(peek(tuner + COST), 1)
    total = peek(tuner + TRIAL_COST) + cost if runs else 0  # the first run moves data between the caches
    mean = max(total // max(runs, 1), 1)
    poke(tuner + TRIAL_COST, total)
    poke(tuner + TRIAL_RUNS, runs + 1)
    if runs == TRIAL or (runs > 1 and 4 * mean > 5 * usual):
        if 20 * mean < 19 * usual:
            poke(tuner + THREADS, peek(tuner + TRIAL_THREADS))
            poke(tuner + COST, mean)
        # After so many runs, the trial has cost 1% of the time.
        lost = 100 * (runs + 1) * (mean - usual) // max(usual, 1)
        poke(tuner + WAIT, min(max(lost, SHORTEST_WAIT), LONGEST_WAIT))
        poke(tuner + SETTLED, peek(tuner + COST))
        poke(tuner + TRIAL_THREADS, 0)
        poke(tuner + TRIAL_RUNS, 0)
