from nanhunt.cli import main

main()
