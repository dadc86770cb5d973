from enginesmith.cli.app import main

main()
