from manifold_milvus.cli import main

raise SystemExit(main())
