from attnpin.cli.main import main

main()
