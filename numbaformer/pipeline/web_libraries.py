"""The JavaScript libraries of a web export. They come from npm or a folder, and must match their hashes."""

import hashlib
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from numbaformer.errors import InputError

_PATIENCE = 600  # seconds for npm


class File(NamedTuple):
    source: str  # in the package
    name: str  # in the export. Some hosts do not know that .mjs is JavaScript
    sha256: str


class Package(NamedTuple):
    name: str
    version: str
    files: Sequence[File]

    @property
    def pinned(self) -> str:
        return f"{self.name}@{self.version}"

    @property
    def archive(self) -> str:
        """As `npm pack` names it."""
        return f"{self.name.lstrip('@').replace('/', '-')}-{self.version}.tgz"

    def place_of(self, file: File) -> str:
        return f"vendor/{self.name.split('/')[-1]}/{file.name}"


# `web/runtime/corrections.js` replaces methods of the tokenizers library, so read it beside a new version.
_PACKAGES = (
    Package(
        "onnxruntime-web",
        "1.31.1",
        [
            File(
                "dist/ort.wasm.bundle.min.mjs",
                "ort.js",
                "51bd7168175767324ab0acfcfc4ca94a096a3826e3ebac9ccc4f195eb865f8dd",
            ),
            File(
                "dist/ort-wasm-simd-threaded.wasm",
                "ort.wasm",
                "4b884c203b0fa48d057be3332c65513ff85aa3c5bddd6946acc0fab7ecda001d",
            ),
        ],
    ),
    Package(
        "@huggingface/tokenizers",
        "0.2.0",
        [
            File(
                "dist/tokenizers.min.mjs",
                "tokenizers.js",
                "258e46332101335ce8d95aed7745b19ac3b46d37f3e159a89cf894c2ea9b1d3a",
            ),
            File("LICENSE", "LICENSE", "c71d239df91726fc519c6eb72d318ec65820627232b2f796219e87dcf35d0ab4"),
        ],
    ),
    Package(
        "@huggingface/jinja",
        "0.5.13",
        [
            File(
                "dist/index.js",
                "jinja.js",
                "aa05843d4423c959bb2bad653fed3752d9f2bd64070f1f6b8372de582dd6c791",
            ),
            File("LICENSE", "LICENSE", "d6e7b19451c1b3d1d66353bb4b1274138953b3bfd9ae60c56e77b1f548796982"),
        ],
    ),
    Package(
        "sentencex-wasm",
        "0.1.31",
        [
            File(
                "sentencex_wasm.js",
                "sentencex.js",
                "91cd634a188f90049043258c56c64311da4d63b427914fc5633ed0041c65d2e3",
            ),
            File(
                "sentencex_wasm_bg.wasm",
                "sentencex.wasm",
                "71bb80e70322706ebb74915f64184f4e219248340142c5bbd43f63f08396c60a",
            ),
            File("LICENSE", "LICENSE", "d6d192c000d71eb9364a2b884d76b5742ebe5bc8d17f93a0e14dba59e4c909ea"),
        ],
    ),
)
PACKAGES = {package.name: package for package in _PACKAGES}
ALWAYS = "onnxruntime-web", "@huggingface/tokenizers"


def fetch_libraries(packages: Sequence[Package], folder: Path | None) -> dict[str, bytes]:
    """The contents of their files, by their places in an export."""
    if folder is not None:
        return _read(packages, folder, str(folder))
    with tempfile.TemporaryDirectory() as scratch:
        _pack(packages, scratch)
        return _read(packages, Path(scratch), "what npm gave")


def _pack(packages: Sequence[Package], folder: str) -> None:
    """`npm pack` only downloads: it installs nothing, and runs no package's scripts."""
    if (npm := shutil.which("npm")) is None:
        raise _lacking(packages, "npm, which comes with Node.js, is not installed")
    command = [npm, "pack", "--ignore-scripts", "--prefer-offline", "--loglevel=error", "--fetch-retries=1"]
    command += [package.pinned for package in packages]
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_PATIENCE,
        )
    except subprocess.TimeoutExpired:
        raise _lacking(packages, f"npm had not finished after {_PATIENCE} seconds") from None
    except OSError as error:
        raise _lacking(packages, f"npm cannot be run ({error.strerror})") from None
    if done.returncode:
        said = next(iter(done.stderr.strip().splitlines()), f"status {done.returncode}")
        raise _lacking(packages, f"npm failed ({said:.200})")


def _read(packages: Sequence[Package], folder: Path, origin: str) -> dict[str, bytes]:
    contents = {}
    for package in packages:
        for file in package.files:
            copies = _copies(folder, package, file)
            found = next((each for each in copies if hashlib.sha256(each).hexdigest() == file.sha256), None)
            if found is None:
                raise _lacking(
                    packages, f"{origin} holds no true copy of {file.source} from {package.pinned}"
                )
            contents[package.place_of(file)] = found
    return contents


def _copies(folder: Path, package: Package, file: File) -> Iterator[bytes]:
    """From an earlier export, from what `npm install` leaves, or from what `npm pack` does."""
    installed = Path(package.name, file.source)
    for path in (package.place_of(file), "node_modules" / installed, installed):
        with suppress(OSError):
            yield (folder / path).read_bytes()
    with suppress(OSError, EOFError, tarfile.TarError), tarfile.open(folder / package.archive) as archive:
        for member in archive:
            if member.name == f"package/{file.source}" and (opened := archive.extractfile(member)):
                yield opened.read()


def _lacking(packages: Sequence[Package], cause: str) -> InputError:
    return InputError(
        f"a web page needs JavaScript libraries, but {cause}. On any machine with npm and a network, run "
        f"`npm pack {' '.join(package.pinned for package in packages)}` in an empty folder, bring that "
        "folder here, and name it with --runtime FOLDER. An earlier web export that has them will do too"
    )
