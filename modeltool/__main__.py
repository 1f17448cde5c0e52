from modeltool.cli.main import main

main(prog_name="modeltool")
