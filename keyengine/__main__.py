from keyengine.cli.main import main

main()
