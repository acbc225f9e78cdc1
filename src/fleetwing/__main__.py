from fleetwing.cli import main

main()
