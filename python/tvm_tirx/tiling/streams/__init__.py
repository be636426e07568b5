"""Write a `Stream` as a tile program, for given `Tiles`. For attention it writes:

    q = load(Q, [b, m * 128, 0]); top = -inf; total = 0; out = 0
    for step in range(m + 1):                            # the steps of which any row sees a part
        s = dot(q, load(K, [b, step * 128, 0]).T)
        if step >= m: s = where(visible, s, -inf)
        new_top = maximum(top, max(s, 1)); p = decay(s, new_top); repair = decay(top, new_top)
        top = new_top; total = total * repair + sum(p, 1)
        out = out * repair + dot(p, load(V, [b, step * 128, 0]))
    store(O, [b, m * 128, 0], out / total)

`places.py` says where a tile's elements lie, and `masks.py` which of them count. `values.py` and
`writer.py` write the program.
"""

from .places import Tiles
from .writer import stream_program
