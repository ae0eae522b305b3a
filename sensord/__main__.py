from sensord.cli import main

main()
