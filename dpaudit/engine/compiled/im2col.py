"""The loops of im2col: copying an image's windows out, and adding their errors back."""

import functools

from dpaudit.engine.compiled.jit import FLOATS, INT, INTS, LANES, Code, Kernel


@functools.lru_cache(maxsize=256)
def mover(length: int, back: bool) -> Kernel:
    """`move(images, count, size, starts, places, pieces)`, for pieces of `length` floats.

    It copies the pieces of `images` [count, size] that begin at `starts` [places] to `pieces`
    [count, places, length]. With `back` it is the transpose, and adds them to `images`.
    """
    code = Code(FLOATS, INT, INT, INTS, INT, FLOATS)
    images, count, size, starts, places, pieces = code.arguments
    whole = length - length % LANES
    for image in code.range(count):
        for place in code.range(places):
            inside = images + image * size + starts[place]
            outside = pieces + (image * places + place) * length
            for start, stop, lanes in ((0, whole, LANES), (whole, length, length - whole)):
                for i in code.range(stop, start, lanes) if start < stop else ():
                    source, piece = (inside + i).vectors(lanes), (outside + i).vectors(lanes)
                    if back:
                        source[0] += piece[0]
                    else:
                        piece[0] = source[0]
    return code.compiled()
