import opkiln

norm = opkiln.Extension.from_package(__name__, "norm")
levels = opkiln.Extension.from_package(__name__, "levels")


@norm.vjp("scale")
def gradients(grads, outputs, x, w, bias, limit):
    return grads[0] * w, (grads[0] * x).sum(0), grads[0].sum(0)
