from miniflow.cli import main

raise SystemExit(main())
