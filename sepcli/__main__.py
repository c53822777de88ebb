from sepcli.cli.app import main

main()
