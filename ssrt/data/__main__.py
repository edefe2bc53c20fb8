"""Show what training will see of a data set: counts, what was cleaned and why, and a contact sheet."""

from pathlib import Path

import numpy as np

from ..config import add_flags
from ..scoring import draw
from ..system.errors import Parser, plain_errors
from ..system.files import atomic, cache_folder, check_outputs, output, write_json
from . import account, catalog, index
from .images import in_parallel, read_image
from .records import check_classes, parse_classes


def main(argv: list[str] | None = None) -> None:
    parser = Parser(prog="python -m ssrt.data", description=__doc__)
    parser.add_argument("data", help="a benchmark's name or a path")
    parser.add_argument("--split", help="default: train, or the only one there is")
    parser.add_argument("--json", type=Path, help="write the counts here")
    parser.add_argument("--sheet", type=Path, help="where the contact sheet goes (default: the cache folder)")
    add_flags(parser, "classes", "data_root", "fog")
    args = parser.parse_args(argv)

    with plain_errors():
        check_outputs([args.json, args.sheet], inputs=[args.data])
        source = catalog.find(args.data, args.data_root, args.fog)
        data = index.load(source, args.split or index.default_split(source, "train"))
        groups = parse_classes(args.classes or catalog.usual_classes(args.data), data.classes)
        if args.classes:
            check_classes(groups, [data])
        data = data.select(groups)
        for _ in in_parallel(lambda path: read_image(path).size, data.paths, "checking images"):
            pass  # a truncated file shows only when it is decoded

        print(f"{data.name}: {data.format}, {len(data):,} images. Splits: {', '.join(source.splits)}")
        if not data.counts.any():
            print("No labels: it can be a target, but not a source, and it cannot be scored.")
            print(catalog.download_hint(args.data, args.data_root))
        else:
            width = max(len(repr(name)) for name in ["class", *data.classes])
            print(f"{'class':{width}} {'images':>8} {'boxes':>9} {'ignored':>8}")
            for label, name in enumerate(data.classes):
                ours = data.labels == label
                images, ignored = len(np.unique(data.image[ours & ~data.ignore])), (ours & data.ignore).sum()
                print(f"{repr(name)[1:-1]:{width}} {images:8,} {data.counts[label]:9,} {ignored:8,}")
            print(f"{len(data) - len(np.unique(data.image[~data.ignore])):,} images have no boxes")
        for note in account.notes(data):
            print(note)

        sheet = args.sheet or cache_folder() / "contact-sheet.jpg"
        draw.save(draw.contact_sheet(data), sheet, output if args.sheet else atomic)
        print(f"contact sheet: {sheet}")
        if args.json:
            counts = dict(zip(data.classes, data.counts.tolist(), strict=True))
            write_json(args.json, {"images": len(data), "boxes": counts})


if __name__ == "__main__":
    main()
