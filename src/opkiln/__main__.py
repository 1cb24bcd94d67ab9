from opkiln._cli import main

raise SystemExit(main())
