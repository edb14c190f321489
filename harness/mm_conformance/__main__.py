from mm_conformance.cli.main import main

main(prog_name="mm-conformance")
