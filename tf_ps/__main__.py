from tf_ps.cli.main import main

main()
