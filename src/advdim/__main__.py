from advdim.cli import main

main()
