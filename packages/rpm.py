"""The .rpm. It runs the .deb's scripts, each at the matching step."""

from pathlib import Path

from packages import deb, tools
from packages.contents import CURRENT, DESCRIPTION, SCRIPTS, SUMMARY, Contents
from packages.target import ENV, GLIBC, HOME, LICENCES

_SPEC = """Name: bayplan
Version: {version}
Release: 1
Summary: {summary}
License: see /{env}/{licences}
AutoReqProv: no
Requires: libc.so.6(GLIBC_{glibc})(64bit)
Requires(pre,preun,postun,posttrans): coreutils, grep

%description
{description}

%files
%defattr(-,root,root,-)
%dir /{home}
/{env}
/usr/bin/bayplan
%doc /usr/share/doc/bayplan
%doc /usr/share/man/man1/*
/usr/share/bash-completion/completions/*
/usr/share/fish/vendor_completions.d/*
/usr/share/zsh/site-functions/*
"""
# rpm passes the number of versions that will be installed. It removes the old files only after %post.
_STEPS = {
    "pre": ("preinst", '[ "$1" -gt 1 ] || exit 0\nset -- upgrade'),
    "posttrans": ("postinst", "set -- configure"),
    "preun": ("prerm", '[ "$1" = 0 ] || exit 0\nset -- remove'),
    "postun": ("postrm", '[ "$1" = 0 ] || exit 0\nset -- remove'),
}


def build(contents: Contents, scratch: Path, folder: Path) -> Path:
    root, version, machine = scratch / "root", deb.sortable(contents.version), contents.architecture.kernel
    contents.lay_out(root, CURRENT)
    (root / "usr/share/zsh/vendor-completions").rename(root / "usr/share/zsh/site-functions")
    tools.write(scratch / "bayplan.spec", _spec(version, root))
    name = f"bayplan-{version}-1.{machine}.rpm"
    macros = {
        "_topdir": scratch,
        "_rpmdir": folder,
        "_rpmfilename": name,
        "_buildhost": "localhost",
        "_binary_payload": "w0.gzdio" if contents.quick else "w6.xzdio",
        "_binary_filedigest_algorithm": 8,  # SHA-256, since a host in FIPS mode refuses MD5
        "_build_id_links": "none",
        "__os_install_post": "%{nil}",  # which would strip and compile with this machine's tools
        "debug_package": "%{nil}",
    }
    options = [f"--define={macro} {value}" for macro, value in macros.items()]
    rpmbuild = tools.require("rpmbuild", "rpm")
    tools.run(rpmbuild, "-bb", f"--target={machine}-linux", *options, scratch / "bayplan.spec")
    return folder / name


def _spec(version: str, root: Path) -> str:
    head = _SPEC.format(
        version=version,
        summary=SUMMARY,
        description="\n".join(DESCRIPTION),
        glibc="{}.{}".format(*GLIBC),
        home=HOME,
        env=ENV,
        licences=LICENCES,
    )
    sections = [head, f"%install\nmkdir -p %{{buildroot}}\ncp -al '{root}/usr' %{{buildroot}}/\n"]
    for step, (script, arguments) in _STEPS.items():
        body = (SCRIPTS / script).read_text().removeprefix("#!/bin/sh\n").replace("%", "%%")
        sections.append(f"%{step}\n{arguments}\n{body}")
    return "\n".join(sections)
