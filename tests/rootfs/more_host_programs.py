"""As test_host_programs.py, for large or slow programs, which the slow lane installs."""

import pytest

from tests.cli.rig import write
from tests.rootfs.test_host_programs import CHROMIUM, PAGE, check

JAVA = """
class Probe { public static void main(String[] none) throws Exception {
    var trust = javax.net.ssl.TrustManagerFactory.getInstance("PKIX");
    trust.init((java.security.KeyStore) null);
    var manager = (javax.net.ssl.X509TrustManager) trust.getTrustManagers()[0];
    System.out.println(manager.getAcceptedIssuers().length > 50);
    var pen = new java.awt.image.BufferedImage(9, 9, 1).createGraphics();
    System.out.println(pen.getFontMetrics().stringWidth("text") > 0);
} }
"""
TEX = r"\documentclass{article}\begin{document}Typeset\end{document}"
PLOT = "import matplotlib.pyplot as p; p.title('a'); p.savefig('a.png')"
PROGRAMS = {
    "java": ("/usr/bin/javac", "/usr/bin/java Probe.java", "true\ntrue"),
    "maven": ("/usr/bin/mvn", "/usr/bin/mvn -B -v | grep -c '^Java version'", "1"),
    "tex and ghostscript": (
        "/usr/bin/pdflatex",
        "pdflatex a.tex >log; gs -q -sDEVICE=txtwrite -o - a.pdf | grep -o Typeset",
        "Typeset",
    ),
    "r": (
        "/usr/bin/Rscript",
        "Rscript -e 'png(\"a.png\"); plot(1); x <- dev.off()'; head -c 4 a.png | tail -c 3",
        "PNG",
    ),
    "a plot": (
        "/usr/lib/python3/dist-packages/matplotlib",
        f'/usr/bin/python3 -c "{PLOT}"; head -c 4 a.png | tail -c 3',
        "PNG",
    ),
    "php": ("/usr/bin/php", "php -r 'echo +extension_loaded(\"ctype\");'", "1"),
    "spelling": ("/usr/share/aspell/en-common.cwl.gz", "echo a wrod | aspell -l en list", "wrod"),
    "fonts": ("/usr/bin/fc-match", "fc-match -f '%{spacing}' monospace", "100"),
    "groff": ("/usr/bin/groff", "man -Tps man | head -c 4", "%!PS"),
    "locales": (
        "/usr/share/i18n/locales/de_DE",
        "localedef -i de_DE -f ISO-8859-1 ./de_DE.ISO-8859-1; "
        "LOCPATH=$PWD LC_ALL=german date -d 2020-10-01 +%B",
        "Oktober",
    ),
    "a login shell": ("/bin/bash", "PATH=/mine:$PATH bash -lc 'echo ${PATH%%:*}'", "/mine"),
    "d-bus": ("/usr/bin/dbus-uuidgen", "dbus-uuidgen --get | wc -c", "33"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_finds_its_files(user, name):
    write(user.project / "Probe.java", JAVA)
    write(user.project / "a.tex", TEX)
    check(user, *PROGRAMS[name])


def test_chromium_keeps_its_own_sandbox_when_it_may_make_user_namespaces(user):
    check(user, "/usr/bin/chromium", f"{CHROMIUM} {PAGE}", "42", "--userns", "--no-workspace")
