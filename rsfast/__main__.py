from rsfast.cli.main import main

main()
