"""The base: the interpreter and the dependencies, which stay the same while bayplan's own code changes.

`python -m packages.base FOLDER` builds one to keep. In it, `root` has the environment, and `glibc` has what
an image needs besides. `root.tar` is the two together, as an image's layer.
"""

import argparse
import os
import shutil
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path

from packages import conda, elf, image, target, tools
from packages.target import (
    ENV,
    GLIBC,
    INTERPRETER,
    LIBRARY,
    LICENCES,
    PYTHON,
    SITE,
    WITHOUT_WHEEL,
    Architecture,
)
from packages.tools import BuildError

PROJECT = Path(__file__).parents[1] / "pyproject.toml"
# For development and for terminals. Leaving them out also leaves out Tk, ncurses and readline.
_UNUSED = (
    *("__pycache__", "site-packages", "config-*", "ensurepip", "venv", "test", "pydoc_data", "_pyrepl"),
    *("idlelib", "tkinter", "_tkinter.*", "turtle*", "curses", "_curses*", "readline.*"),
    *("_test*", "_ctypes_test.*", "xx*", "_xx*", "_sysconfigdata_*_conda*", "*.orig"),
)
# glibc loads these by itself: the first to end a thread, the others to look up names.
_LIBGCC, _NAME_SERVICES = "libgcc_s.so.1", ("libnss_dns.so.2", "libnss_files.so.2", "libresolv.so.2")


def build(folder: Path, architecture: Architecture) -> None:
    env, sysroot = folder / "root" / ENV, f"sysroot_{architecture.conda}"
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # These have to run here, whatever the packages are for.
        conda.create(scratch / "builder", target.native(), f"python={PYTHON}", "pip", "patchelf")
        python, prefix = scratch / "builder/bin/python", scratch / "prefix"
        specs = f"python={PYTHON}", "libstdcxx", "ca-certificates", "{}={}.{}".format(sysroot, *GLIBC)
        packages = conda.create(prefix, architecture, *specs)
        _add_interpreter(env, prefix)
        _add_dependencies(env / SITE, python, architecture, scratch / "wheels")
        taken = {INTERPRETER, *_add_libraries(env, prefix)}
        _add_licences(env / LICENCES, [it for it in packages if it.files & taken])
        _strip(env, architecture)
        _link_wheels(env, scratch / "builder/bin/patchelf")
        compile_below(folder / "root", python)
        found = elf.read_all(env)
        if faults := list(elf.faults(found, architecture)):
            raise BuildError("\n".join([*faults, "Require a release of that package which does not."]))
        needed = {it for needs in found.values() for it in needs.libraries if elf.FROM_GLIBC.fullmatch(it)}
        _add_glibc(folder / "glibc", prefix, needed)
        for_image = [it for it in packages if it.name in (sysroot, "ca-certificates")]
        _add_licences(folder / "glibc/usr/share/licenses", for_image)
        check_no_trace(folder, scratch)
    image.write_layer(folder / "root.tar", folder / "glibc", folder / "root")


def compile_below(root: Path, python: Path) -> None:
    """Python never compares such bytecode with its source, so no copy and no clock makes it write any."""
    options = "-q", "-f", "--invalidation-mode", "unchecked-hash", "-s", root, "-p", "/"
    tools.run(python, "-I", "-B", "-m", "compileall", *options, root / ENV / LIBRARY)


def check_no_trace(folder: Path, *private: Path) -> None:
    for path in tools.files(folder):
        content = path.read_bytes()
        for each in private:
            if bytes(each) in content:
                raise BuildError(f"{path} names {each} of this machine; have the build leave that out")


def _add_interpreter(env: Path, prefix: Path) -> None:
    tools.copy((prefix / INTERPRETER).resolve(), env / INTERPRETER)
    ignore = shutil.ignore_patterns(*_UNUSED)
    shutil.copytree(prefix / LIBRARY, env / LIBRARY, ignore=ignore, copy_function=shutil.copyfile)


def _add_libraries(env: Path, prefix: Path) -> set[str]:
    """Takes those that something in the environment needs, and returns their paths."""
    taken: set[str] = set()
    wanted = [_LIBGCC, *(it for needs in elf.read_all(env).values() for it in needs.libraries)]
    while wanted:
        path = f"lib/{wanted.pop()}"
        if path not in taken and (prefix / path).exists():
            taken.add(path)
            tools.copy((prefix / path).resolve(), env / path)
            wanted += needs.libraries if (needs := elf.read(env / path)) else ()
    return taken


def _strip(env: Path, architecture: Architecture) -> None:
    """Four fifths of the interpreter are for debuggers."""
    triplet = f"{architecture.kernel}-linux-gnu"
    program = "strip" if architecture == target.native() else f"{triplet}-strip"
    tools.require(program, "binutils" if program == "strip" else f"binutils-{triplet.replace('_', '-')}")
    tools.run(
        program, "--strip-unneeded", *(env / path for path in elf.read_all(env) if not path.startswith(SITE))
    )


def _link_wheels(env: Path, patchelf: Path) -> None:
    """A wheel may count on the host's libstdc++. The program's own search path works only with /proc."""
    found = elf.read_all(env)
    for path in found:
        if path.startswith(SITE) and elf.out_of_reach(path, found):
            relative = os.path.relpath("lib", os.path.dirname(path))
            tools.run(patchelf, "--force-rpath", "--add-rpath", f"$ORIGIN/{relative}", env / path)


def _add_dependencies(site: Path, python: Path, architecture: Architecture, wheels: Path) -> None:
    requirements = tomllib.loads(PROJECT.read_text())["project"]["dependencies"]
    pip = python, "-I", "-m", "pip"
    from_source = [it for it in requirements if it.startswith(WITHOUT_WHEEL)]
    tools.run(*pip, "wheel", "--no-deps", "--wheel-dir", wheels, *from_source)
    options = "--no-compile", "--only-binary=:all:", f"--find-links={wheels}", *_platforms(architecture)
    tools.run(*pip, "install", "--target", site, *options, *requirements)
    # The scripts name this machine's interpreter, and the records list the scripts.
    shutil.rmtree(site / "bin")
    for record in site.glob("*.dist-info/RECORD"):
        record.unlink()


def _platforms(architecture: Architecture) -> Iterator[str]:
    for tag in "2014", *(f"_2_{minor}" for minor in range(GLIBC[1], 16, -1)):
        yield f"--platform=manylinux{tag}_{architecture.kernel}"


def _add_licences(folder: Path, packages: list[conda.Package]) -> None:
    """Those of the dependencies are in their own .dist-info folders."""
    lines = (f"{it.name} {it.version} (conda-forge's build {it.build}): {it.licence}\n" for it in packages)
    tools.write(folder / "INDEX", "".join(lines))
    for package in packages:
        for text in package.licence_files:
            tools.copy(text.resolve(), folder / package.name / text.name)


def _add_glibc(root: Path, prefix: Path, libraries: set[str]) -> None:
    (source,) = prefix.glob("*-conda-linux-gnu/sysroot/lib64")
    for name in {*libraries, *_NAME_SERVICES, *(it.name for it in source.glob("ld-linux-*"))}:
        tools.copy((source / name).resolve(), root / "lib64" / name)
    (root / "lib").symlink_to("lib64")  # where arm64 has its loader
    tools.copy(prefix / "ssl/cacert.pem", root / "etc/ssl/certs/ca-certificates.crt")
    tools.write(root / "etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n")
    tools.write(root / "etc/passwd", "root:x:0:0::/:\n")
    tools.write(root / "etc/group", "root:x:0:\n")
    (root / "tmp").mkdir()
    (root / "tmp").chmod(0o1777)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m packages.base", description=__doc__)
    parser.add_argument("folder", type=Path)
    os.umask(0o022)
    try:
        build(parser.parse_args().folder.resolve(), target.native())
    except BuildError as error:
        parser.exit(1, f"{error}\n")
