"""The command line. Each command imports its work when it runs, so that `--help` stays quick."""


def main() -> None:
    from kerneljudge.cli.app import start

    start()
