import os

T = dict(x.split("=") for x in os.environ.get("TUNE", "").split(",") if x)


def get(name, default):
    return type(default)(T.get(name, default))
