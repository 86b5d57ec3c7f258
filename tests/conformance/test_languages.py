"""Every language, and the compile step."""

import json

import pytest

from support.host import SCALE
from support.programs import COMPILED, OBEDIENT
from support.server import Server

pytestmark = pytest.mark.only("container")
native = pytest.mark.native


@native
@pytest.mark.parametrize("language", OBEDIENT)
def test_a_language_reads_its_input_and_reports_errors_and_limits(server, language):
    def run(word, **fields):
        limits = {"memory_mib": 256}
        return server.execute(
            OBEDIENT[language], language=language, stdin=f"{word}\n", limits=limits, **fields
        )

    said = run("wörld")
    assert (said["status"], said["stdout"], said["stderr"]) == ("ok", "hello wörld\n", ""), said
    assert said.get("compile", {}).get("status") == ("ok" if language in COMPILED else None)
    failed = run("fail")
    assert (failed["status"], failed["stdout"]) == ("error", "") and "boom" in failed["stderr"]
    assert run("spin", timeout=0.5)["status"] == "timeout"
    assert run("grow")["status"] == "memory_limit"

    broken = server.execute("\n) nonsense (\n", language=language)
    assert (broken["status"], broken["stdout"]) == ("compile_error" if language in COMPILED else "error", "")
    assert broken["exit_code"] > 0 and broken["stderr"]
    if language in COMPILED:
        assert broken["stderr"] == broken["compile"]["output"] and "main." in broken["stderr"].lower()


@native
def test_pytest_runs_tests_against_the_given_files(server):
    def run(body):
        code = "from solution import double\ndef test_it(): assert double(int(input())) == 6"
        files = [{"path": "solution.py", "content": f"def double(x): {body}"}]
        return server.execute(code, language="pytest", files=files, stdin="3", args=["-s"], timeout=3)

    assert "1 passed" in run("return 2 * x")["stdout"]
    failed = run("return x")
    assert (failed["status"], failed["exit_code"]) == ("error", 1) and "assert 3 == 6" in failed["stdout"]
    assert run("return [bytearray(2**20) for _ in range(999)]")["status"] == "memory_limit"


@pytest.mark.only("container", "runc", "runsc", "process", "process-bare", "vm")
@pytest.mark.native
def test_a_compiled_program_runs_under_limits_that_its_compiler_would_exceed(server):
    limits = {"memory_mib": 64 if server.account.target.runtime else 16, "processes": 1}
    request = {"code": "#warning careful\n" + OBEDIENT["c"], "language": "c", "stdin": "c", "limits": limits}
    request |= {"timeout": 30 * SCALE, "compile": {"timeout": 60 * SCALE}}
    while (answer := server.request(request)).json.get("error_code") == "image_preparing":
        assert "polyglot is being readied" in answer.json["message"]
    result = answer.json
    assert (result["status"], result["stdout"], result["stderr"]) == ("ok", "hello c\n", ""), result
    assert "careful" in result["compile"]["output"] and result["tier"] == server.tier
    broken = server.request({**request, "code": "int main( {"}).json
    assert broken["status"] == "compile_error" and "main.c:1:" in broken["stderr"]


@native
@pytest.mark.parametrize(
    "code, limit, status",
    [
        ('#include "/dev/ptmx"', {"timeout": 0.3}, "timeout"),
        ('#include "/dev/zero"', {"memory_mib": 64}, "memory_limit"),
    ],
)
def test_the_compiler_has_limits_of_its_own(server, code, limit, status):
    result = server.execute(code, language="c", compile=limit)
    assert (result["status"], result["compile"]["status"]) == ("compile_error", status)
    assert f"`compile.{next(iter(limit))}` raises it" in result["stderr"]


@native
def test_the_compilers_files_and_time_are_not_the_programs(server):
    code = "const char big[40 << 20] = {1};\nint main(int n) { return big[n]; }"
    result = server.execute(code, language="c", limits={"memory_mib": 16, "cpu_time": 0.03})
    assert result["status"] == "ok" and result["usage"]["cpu_ms"] < result["compile"]["cpu_ms"], result


@native
def test_a_policy_binds_the_program_and_hides_files_from_the_compiler(server, share):
    code = '#include <stdio.h>\n#include <unistd.h>\nint main() { if (fork() < 0) puts("refused"); }'
    assert server.output(code, language="c") == ""
    strict = {"level": "strict", "commands": {"allow": []}}
    assert (
        server.output(code, language="c", policy=strict, env={"GCC_EXEC_PREFIX": "/nowhere/"}) == "refused\n"
    )

    peek = {"code": '#include "/etc/passwd"', "language": "c"}
    assert "root:x" in server.execute(**peek)["stderr"]
    assert (
        "root:x" not in server.execute(**peek, policy={"filesystem": {"blocked": ["/etc/passwd"]}})["stderr"]
    )

    hidden = {"filesystem": {"blocked": ["/etc/passwd", "/workspace/a"], "read_only": [f"{share}:in"]}}
    touch = '#include <stdio.h>\nint main() { return fopen("/etc/passwd", "r") || fopen("in/x", "w"); }'
    policies = {}, hidden, {**hidden, **strict}
    assert [server.execute(touch, language="c", policy=one)["exit_code"] for one in policies] == [1, 0, 0]

    swap = {"filesystem": {"read_only": [f"{share}:/usr/local/bin"]}}
    assert server.refusal(code, language="c", policy=swap)[0] == 200
    assert "could change the compiler" in server.refusal(code, language="c", policy={**swap, **strict})[2]


@native
def test_javac_loads_no_plug_in_from_the_callers_files(server):
    service = {"path": "META-INF/services/com.sun.source.util.Plugin", "content": "Planted"}
    request = {"files": [service, {"path": "A.java", "content": "class A {}"}], "image": "polyglot"}
    assert "Planted" in server.execute("javac -proc:none A.java", language="bash", **request)["stderr"]
    compiled = server.execute("class B {}", language="java", **request)["compile"]
    assert (compiled["status"], compiled["output"]) == ("ok", "")


OVERFLOW = "static int f() { return f() + 1; } public static void main(String[] a) { f(); }"
ORDINARY = {
    "Go with no main package": ("go", "package solution\nfunc F() {}", "compile_error"),
    "newer array methods": ("typescript", "const a: number[] = [2, 1].toSorted().with(0, 3)", "ok"),
    "deep Ruby": ("ruby", "def f(n) = n.zero? ? 0 : f(n - 1) + 1\nThread.new { f(9) }.join\nf(50_000)", "ok"),
    "endless Java": ("java", f"class A {{ {OVERFLOW} }}", "error"),
    "one huge vector": ("rust", "fn main() { std::hint::black_box(vec![1u8; 1 << 46]); }", "memory_limit"),
}


@native
@pytest.mark.parametrize("case", ORDINARY)
def test_what_models_often_write_gets_the_right_verdict(server, case):
    language, code, status = ORDINARY[case]
    result = server.execute(code, language=language, limits={"memory_mib": 256})
    assert result["status"] == status, result


@native
def test_deep_recursion_in_cpp_follows_the_stack_limit(server):
    code = """#include <cstdio>
long down(long n) { volatile char pad[100]; pad[0] = 1; return n ? down(n - 1) + pad[0] : 0; }
int main() { std::printf("%ld", down(1000000)); }"""
    assert server.output(code, language="cpp", limits={"stack_mib": 512}) == "1000000"
    assert server.execute(code, language="cpp", limits={"stack_mib": 8})["signal"] == 11


@native
def test_toolchain_caches_are_warm(server):
    code = """
cp go.txt main.go; CGO_ENABLED=0 go build -v -o /dev/null main.go 2>&1
echo '#include <bits/stdc++.h>' | g++ -std=gnu++20 -O2 -pthread -H -fsyntax-only -xc++ - 2>&1 | head -c1
javac -J-XX:+UseSerialGC -J-XX:SharedArchiveFile=/var/cache/javac.jsa -J-Xlog:class+load -version |
    grep -m1 -o '(top)'
"""
    said = server.bash(code, image="polyglot", files=[{"path": "go.txt", "content": OBEDIENT["go"]}])
    assert said == "command-line-arguments\n!(top)\n"


@native
def test_java_finds_its_main_class_and_one_huge_array_is_a_memory_limit(server):
    code = "package a; class Helper {} class App { public static void main(String[] a) { BODY } }"
    assert server.output(code.replace("BODY", "System.out.print(a[0]);"), language="java", args=["x"]) == "x"
    huge = code.replace("BODY", "System.out.print(new long[1 << 29].length);")
    assert server.execute(huge, language="java")["status"] == "memory_limit"


@native
def test_languages_are_listed_with_their_versions(server):
    listed = {entry["name"]: entry for entry in server.get("/languages").json["languages"]}
    assert set(listed) == {*OBEDIENT, "pytest"}
    assert all(entry["state"] == "ready" and entry["version"][0].isdigit() for entry in listed.values()), (
        listed
    )
    assert listed["python"]["version"] == server.output(
        "import platform; print(end=platform.python_version())"
    )
    assert [listed["cpp"][key] for key in ("image", "file", "compiled")] == ["polyglot", "main.cpp", True]


@native
def test_an_image_that_lacks_the_toolchain_is_the_callers_to_change(server):
    status, code, message = server.refusal(language="go", image="base")
    assert (status, code) == (400, "language_unavailable") and "there is no go" in message


@native
def test_the_command_line_infers_the_language_and_shows_the_compilers_text(flashpan, tmp_path):
    (tmp_path / "main.cpp").write_text(OBEDIENT["cpp"])
    (tmp_path / "bad.rs").write_text("fn main() { nope }")
    assert flashpan("run", str(tmp_path / "main.cpp"), stdin="cli").stdout == "hello cli\n"
    ran = flashpan("run", str(tmp_path / "bad.rs"))
    assert ran.returncode == 1 and "cannot find value `nope`" in ran.stderr


@native
def test_an_operator_adds_a_language_and_holds_compilers_to_the_ceilings(target, account, flashpan, tmp_path):
    config = """
ceilings = { timeout = 5, limits.memory_mib = 300, compile.timeout = 20 }
[languages.perl]
aliases = ["pl"]
file = "main.pl"
compile = ["perl", "-c", "main.pl"]
run = ["perl", "main.pl"]
env = { CPUS = "{cpus}" }
version = ["perl", "-e", "print $^V"]
"""
    (tmp_path / "job.pl").write_text("print $ENV{CPUS}")
    with Server(target, "--pool", "0", account=account, config=config) as server:
        ran = flashpan(
            "run", "--json", str(tmp_path / "job.pl"), FLASHPAN_URL=f"http://127.0.0.1:{server.port}"
        )
        result = json.loads(ran.stdout)
        limits = server.get(f"/receipts/{result['id']}").json["limits"]
        assert (result["stdout"], limits["compile"]) == ("1", {"timeout_ms": 20_000, "memory_mib": 300})
        assert server.execute("}", language="perl", timeout=5)["status"] == "compile_error"
        assert server.refusal(language="perl", compile={"memory_mib": 301})[:2] == (403, "ceiling_exceeded")
        assert {entry["name"]: entry["version"] for entry in server.get("/languages").json["languages"]}[
            "perl"
        ] > "5."
