"""Names the kinds of file that no reader can read as a stream, so that none is taken for text."""

import re

from evenkeel.jobs.data.readers.readable import Readable
from evenkeel.monitor.common.errors import InputError

SIGNATURE_BYTES = 512

_CONVERT = "which Evenkeel does not read. Save the table as Parquet or CSV."
_UNPACK = "which Evenkeel does not read. Unpack it first."
_RECOMPRESS = "which Evenkeel does not read. Decompress it, or write it with gzip or zstd."
_MISPLACED = (
    "but it is compressed as a whole, or the source's `format` is wrong. Decompress it, or correct `format`."
)
# Each pattern holds a byte that text does not, or is too long to be the start of a column's name.
_SIGNATURES = [
    (rb"Obj\x01", "an Avro file", _CONVERT),
    (rb"SEQ[\x04-\x06].org\.", "a Hadoop SequenceFile", _CONVERT),
    (rb"RCF\x01", "a Hive RCFile", _CONVERT),
    (rb"FEA1\x00", "a Feather file of version 1", _CONVERT),
    (rb"PARE.*\x00", "an encrypted Parquet file", _CONVERT),
    (rb"\x80[\x02-\x05]", "a Python pickle", _CONVERT),
    (rb"\x93NUMPY", "a NumPy array (.npy)", _CONVERT),
    (rb"SQLite format 3\x00", "an SQLite database", _CONVERT),
    (rb".{8}DUCK.\x00", "a DuckDB database", _CONVERT),
    (rb"RD[ABX][23]\n[ABX]\n|X\n\x00\x00\x00[\x02\x03]", "an R data file", _CONVERT),
    (rb"MATLAB \d\.\d MAT-file", "a MATLAB file", _CONVERT),
    (rb"<stata_dta>", "a Stata file", _CONVERT),
    (rb"\$FL[23]@\(#\)", "an SPSS file", _CONVERT),
    (rb"\x00{12}\xc2\xea\x81\x60", "a SAS file", _CONVERT),
    (rb"root\x00", "a ROOT file", _CONVERT),
    (rb"CDF[\x01\x02\x05]\x00", "a NetCDF file", _CONVERT),
    (rb"%PDF-\d", "a PDF document", _CONVERT),
    (rb"\x89PNG|\xff\xd8\xff", "an image", _CONVERT),
    (rb".{257}ustar(\x0000|  \x00)", "a tar archive", _UNPACK),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive", _UNPACK),
    (rb"7z\xbc\xaf\x27\x1c", "a 7z archive", _UNPACK),
    (rb"Rar!\x1a\x07", "a RAR archive", _UNPACK),
    (rb"\x89LZO", "compressed with LZO", _RECOMPRESS),
    (rb"LZIP\x01", "compressed with lzip", _RECOMPRESS),
    (rb"\x1f\x9d", "compressed with Unix compress", _RECOMPRESS),
    (rb"\x5d\x00\x00", "compressed with LZMA", _RECOMPRESS),
    (rb"\xff\x06\x00\x00sNaPpY|\x82SNAPPY\x00", "compressed with framed Snappy", _RECOMPRESS),
    (rb"\x02\x21\x4c\x18|LZ4Block.*\x00", "compressed with an older kind of LZ4", _RECOMPRESS),
    (rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|BZh[1-9]1AY&SY|\xfd7zXZ\x00", "compressed twice", _RECOMPRESS),
    (rb"PAR1\x15", "a Parquet file", _MISPLACED),
    (rb"ORC.*\x00", "an ORC file", _MISPLACED),
    (rb"ARROW1\x00|\xff\xff\xff\xff..\x00\x00", "an Arrow file", _MISPLACED),
    (rb"\x89HDF", "an HDF5 file", _MISPLACED),
    (rb"\xd0\xcf\x11\xe0", "an Office document", _MISPLACED),
    (rb"version https://git-lfs\.", "a Git LFS pointer", "and holds no data. Fetch it with `git lfs pull`."),
]


def refuse_known_format(path: Readable, start: bytes) -> None:
    """Raise an `InputError` that names the format, if the first decompressed bytes of a file show one."""
    for pattern, name, advice in _SIGNATURES:
        if re.match(pattern, start, re.DOTALL):
            raise InputError(f"{path} is {name}, {advice}")
