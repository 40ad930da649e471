from h3_studio.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
