from yurt.cli.main import main

main()
