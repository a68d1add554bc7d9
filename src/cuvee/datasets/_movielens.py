"""MovieLens, downloaded from GroupLens on first use and then cached."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple
from zipfile import ZipFile

from cuvee.errors import CuveeError
from cuvee.utils import progress
from cuvee.utils.atomic_write import write_atomically
from cuvee.utils.validation import check_choice

_BASE_URL = "https://files.grouplens.org/datasets/movielens/"
_TERMS = (
    "MovieLens is the work of GroupLens Research at the University of Minnesota. Its terms allow research use, ask you "
    "to cite it (Harper and Konstan 2015), and require their permission for commercial use. They are in {readme}."
)


class MovieLens(NamedTuple):
    """The paths of a release, which `cuvee.fit` reads directly."""

    ratings: Path
    items: Path
    users: Path | None


class _Release(NamedTuple):
    checksum: str
    ratings: str = "ratings.csv"
    items: str = "movies.csv"
    users: str | None = None


_RELEASES = {
    "100k": _Release(
        "sha256:50d2a982c66986937beb9ffb3aa76efe955bf3d5c6b761f4e3a7cd717c6a3229", "u.data", "u.item", "u.user"
    ),
    "1m": _Release(
        "sha256:a6898adb50b9ca05aa231689da44c217cb524e7ebd39d264c56e2832f2c54e20",
        "ratings.dat",
        "movies.dat",
        "users.dat",
    ),
    "10m": _Release("md5:ce571fd55effeba0271552578f2648bd", "ratings.dat", "movies.dat"),
    "20m": _Release("sha256:96f243c338a8665f6bcc89c53edf6ee39162a846940de6b7c8c48aeada765ff3"),
    "25m": _Release("sha256:8b21cfb7eb1706b4ec0aac894368d90acf26ebdfb6aced3ebd4ad5bd1eb9c6aa"),
    "32m": _Release("md5:d472be332d4daa821edc399621853b57"),
    "latest-small": _Release("sha256:696d65a3dfceac7c45750ad32df2c259311949efec81f0f144fdfb91ebc9e436"),
}


def movielens(size: str = "100k", *, cache_directory: str | os.PathLike[str] | None = None) -> MovieLens:
    """Download a MovieLens release unless it is cached, verify its checksum, and log its terms of use.

    Parameters
    ----------
    size
        "100k", "1m", "10m", "20m", "25m", "32m" or "latest-small".
    cache_directory
        The directory that stores the files. The default is in the user's cache directory.

    Returns
    -------
    MovieLens
        The paths `ratings`, `items` and `users`. `users` is None for a release without user features.

    Raises
    ------
    SettingError
        If there is no such release.
    CuveeError
        If the download fails or has the wrong checksum.
    """
    import pooch

    key = check_choice("size", size.lower().removeprefix("ml-"), _RELEASES)
    release = _RELEASES[key]
    archive = Path(cache_directory or pooch.os_cache("cuvee")).expanduser() / f"ml-{key}.zip"
    url = _BASE_URL + archive.name
    try:
        pooch.retrieve(url, release.checksum, archive.name, archive.parent)
    except (OSError, ValueError) as error:  # A failed request is an OSError, and a wrong checksum is a ValueError.
        raise CuveeError(f"Cannot download {url} into {archive.parent}: {error}") from error
    paths = _extract_files(archive, (release.ratings, release.items, release.users))
    readme = next(path for name, path in paths.items() if name.startswith("README"))
    progress.log_info(_TERMS.format(readme=readme))
    return MovieLens(paths[release.ratings], paths[release.items], paths.get(release.users or ""))


def _extract_files(archive: Path, names: tuple[str | None, ...]) -> dict[str, Path]:
    """Extract `names` and the README atomically, so that an interruption leaves no partial file. Return their paths."""
    output_directory = archive.with_suffix("")
    output_directory.mkdir(exist_ok=True)
    paths = {}
    with ZipFile(archive) as zip_file:
        for member in zip_file.namelist():
            if (name := Path(member).name) in names or name.startswith("README"):
                paths[name] = output_directory / name
                if not paths[name].exists():
                    with (
                        zip_file.open(member) as source,
                        write_atomically(paths[name]) as temporary_path,
                        temporary_path.open("wb") as destination,
                    ):
                        shutil.copyfileobj(source, destination)
    return paths
