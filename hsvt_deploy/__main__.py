"""`python -m hsvt_deploy`, which is also how torchrun starts training."""

from hsvt_deploy.cli.commands import hsvt

if __name__ == "__main__":
    hsvt()
