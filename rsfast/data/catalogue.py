"""The datasets that rsfast knows by name."""

from dataclasses import dataclass

USUAL_TRAIN_RATIO = 0.8


@dataclass(frozen=True)
class Download:
    """A file in a Hugging Face dataset repository."""

    repository: str
    revision: str
    file: str
    algorithm: str
    checksum: str


@dataclass(frozen=True)
class Entry:
    images: int
    classes: int
    terms: str
    origin: Download | str  # or how to fetch it by hand
    size: int | None = None
    train_ratio: float = USUAL_TRAIN_RATIO
    bands: tuple[str, ...] = ()  # for files that do not name their own


CATALOGUE = {
    "nwpu45": Entry(
        images=31_500,
        classes=45,
        terms="CC BY-NC 4.0 (Cheng, Han and Lu, 2017)",
        origin=Download(
            "isaaccorley/resisc45",
            "883edc0eee77b2c84225472f10f126e3ed83fa6e",
            "NWPU-RESISC45.zip",
            "md5",
            "75206b2e16446591afa88e2628744886",
        ),
        size=256,
        train_ratio=0.2,
    ),
    "aid30": Entry(
        images=10_000,
        classes=30,
        terms="not stated by its authors",
        origin="AID.zip from captain-whu.com/project/AID",
        size=256,
        train_ratio=0.2,
    ),
    "afgr50": Entry(
        images=12_500,
        classes=50,
        terms="for research only",
        origin="the archive linked from github.com/wgqqgw/BIT-KTYG-AFGR",
        size=256,
        train_ratio=0.2,
    ),
    "so2sat": Entry(
        images=376_485,  # without the test set that version 2 added
        classes=17,
        terms="CC BY 4.0",
        origin="the .h5 files, into one folder, from github.com/zhu-xlab/So2Sat-LCZ42",
    ),
    "eurosat": Entry(
        images=27_000,
        classes=10,
        terms="MIT (Helber, Bischke, Dengel and Borth, 2019); Copernicus Sentinel data",
        origin=Download(
            "torchgeo/eurosat",
            "c877bcd43f099cd0196738f714544e355477f3fd",
            "EuroSAT.zip",
            "sha256",
            "8ebea626349354c5328b142b96d0430e647051f26efc2dc974c843f25ecf70bd",
        ),
    ),
    "eurosat-ms": Entry(
        images=27_000,
        classes=10,
        terms="MIT (Helber, Bischke, Dengel and Borth, 2019); Copernicus Sentinel data",
        origin=Download(
            "torchgeo/eurosat",
            "1ce6f1bfb56db63fd91b6ecc466ea67f2509774c",
            "EuroSATallBands.zip",
            "sha256",
            "751f070f9bffa2eed48b24ca2dd0b02959280c08837e8c9a5532a67ba611df59",
        ),
        # B8A is last in the files, not ninth as in the paper.
        bands=(*(f"B{number:02d}" for number in range(1, 13)), "B8A"),
    ),
    "ucmerced": Entry(
        images=2_100,
        classes=21,
        terms="public domain USGS imagery (Yang and Newsam, 2010)",
        origin=Download(
            "torchgeo/ucmerced",
            "7c5ef3454d9b1cccfa7ccde0c01fc8f00a45909a",
            "UCMerced_LandUse.zip",
            "md5",
            "5b7ec56793786b6dc8a908e8854ac0e4",
        ),
    ),
}
