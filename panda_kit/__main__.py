"""`python -m panda_kit` is the same as `panda-kit`."""

from panda_kit.cli import main

raise SystemExit(main())
