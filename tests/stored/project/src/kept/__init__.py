import opkiln

answer = opkiln.Extension.from_package(__name__, "answer")
arrays = opkiln.Extension.from_package(__name__, "arrays")
