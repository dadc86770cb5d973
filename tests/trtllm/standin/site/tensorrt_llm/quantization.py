from enum import Enum

QuantAlgo = Enum("QuantAlgo", ["W8A16", "W4A16", "W4A16_AWQ", "FP8", "INT8"])
