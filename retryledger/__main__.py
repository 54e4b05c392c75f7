from retryledger.cli import main

main()
