from tapwell.cli import main

main()
