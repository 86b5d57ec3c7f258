use super::{LatestAnalysis, Question, join_reply};

/// Returns a question about a completion, which is judged by test code.
pub fn question<'a>(language: &'a str, prompt: &'a str, tests: &'a str) -> Question<'a> {
    Question {
        language,
        preamble: "",
        prompt,
        tests: Some(tests),
        entry_point: None,
        is_whole_program: false,
        accepts_bare_code: true,
    }
}

pub fn join(question: Question<'_>, reply: &str) -> String {
    join_reply(question, &Default::default(), reply, |tag| tag == question.language)
        .expect("the reply has code")
}

/// Asserts that a reply with these `blocks` gives the `expected` code, apart from the amounts of white space.
#[track_caller]
fn assert_joins(question: Question<'_>, blocks: &[&str], expected: &str) {
    let fenced = |code: &&str| format!("Look:\n```{}\n{code}\n```\n", question.language);
    let source = join(question, &blocks.iter().map(fenced).collect::<String>());
    let spaced = |code: &str| code.split_whitespace().collect::<Vec<_>>().join(" ");
    assert_eq!(spaced(&source), spaced(expected), "{blocks:?}");
}

#[test]
fn a_whole_function_takes_the_place_of_the_open_one() {
    for (language, prompt, code) in [
        ("javascript", "const f = (a) => {\n", "function f(b) { 1 }"),
        ("javascript", "function f(a){\n", "const f = a => 1"),
        ("javascript", "function f(a){\n", "const f = memoize(g)"),
        ("typescript", "function f(a: number): number {\n", "const f = (a: number): number => 1"),
        ("cpp", "int f(string a){\n/* Doc. */\n", "int f(const string& a) { return 1; }"),
        ("rust", "fn f(a: i32) {\n", "#[inline]\npub fn f<'a>(a: &'a str) { '{'; }"),
        ("ruby", "# Doc.\ndef f(a)\n", "def f(a)\nputs a\nend"),
        ("r", "# Doc.\nf <- function(a) {", "f = function(a)\n{\n  print(a)\n}"),
        ("bash", "#!/bin/bash\nf() {\n", "function f {\necho \"${#1}\"\n}"),
    ] {
        assert_joins(question(language, prompt, "f(1)"), &[code], code);
    }
}

#[test]
fn a_body_continues_the_prompt_whether_or_not_it_closes_the_function() {
    for body in ["  return f(a - 1);\n}", "  return f(a - 1);", "  return f(a - 1);\n}\nint main() {}"] {
        let blocks = [body, "f(2);"];
        let prompt = "int f(int a) {\n";
        assert_joins(question("cpp", prompt, "int main() {}"), &blocks, "int f(int a) { return f(a - 1); }");
        assert_joins(question("cpp", prompt, "}\nint main() {}"), &blocks, "int f(int a) { return f(a - 1);");
    }
    let python = question("python", "def f(a):\n", "f(1)");
    assert_joins(python, &["import os", "    print(a)\nprint(f(1))"], "import os def f(a): print(a)");
}

#[test]
fn what_the_tests_close_is_left_open() {
    let cpp = question("cpp", "int f() {\n", "}\nint main() { f(); }");
    assert_joins(
        cpp,
        &["int g();\nint f() { g(); }\nint g() { 1; }\nint x;"],
        "int g(); int f() { g(); } int x; int g() { 1;",
    );
    let rust = question("rust", "fn f() {\n", "}\nfn main() { f(); }");
    assert_joins(
        rust,
        &["fn f() { 1 } // }\nconst X: T = T { a: 1 };"],
        "const X: T = T { a: 1 }; fn f() { 1",
    );
    let java = question("java", "class Problem {\nint f() {\n", "}\nvoid main() { f(); }\n}");
    assert_joins(
        java,
        &["class Problem {\nint f() { 1; }\nint x;\n}\nclass B {}"],
        "class B {} class Problem {int x; int f() { 1;",
    );
    assert_joins(question("bash", "f() {\n", "}\nf"), &["f() ( echo )"], "f() ( echo ) { :");
}

#[test]
fn java_methods_end_up_in_the_prompts_class() {
    let prompt = "import a;\nclass Solution {\nint g() { 2; }\npublic List<Long> f(int a) {\n";
    let java = question("java", prompt, "public class Main { void main() { new Solution().f(); } }");
    let main = "public static void main(String[] a) { f(); }";
    for blocks in [
        &["import b;\nint f() { 1; }"][..],
        &["import b;\nint f() { 1; }\n}"],
        &[&format!(
            "package p;\nimport a;\nimport b;\npublic class Solution {{\nint f() {{ 1; }}\n{main}\n}}"
        )],
        &[&format!("import b;\npublic class Main {{\nint f() {{ 1; }}\n{main}\n}}")],
        &[&format!("import b;\nclass Solution {{\nint f() {{ 1; }}\n}}\npublic class Main {{\n{main}\n}}")],
        &["import b;", "class Solution {\nint f() { 1; }\n}", &format!("class Main {{\n{main}\n}}")],
    ] {
        assert_joins(java, blocks, "import a; import b; class Solution { int g() { 2; } int f() { 1; } }");
    }
    let parts = ["class Solution {\nint f() { h(); }\n}", "class Solution {\nint h() { 1; }\n}"];
    assert_joins(java, &parts, "import a; class Solution { int g() { 2; } int f() { h(); } int h() { 1; } }");
}

#[test]
fn imports_are_neither_repeated_nor_unused() {
    let go = question(
        "go",
        "package f_test\nimport (\n\"testing\"\n)\nfunc F() {\n",
        "func TestF(t *testing.T) { F() }",
    );
    let code = "package main\nimport (\n\"fmt\"\ns \"sort\"\n)\nimport \"os\"\nfunc F() { s.X() }\nfunc main() { fmt.X(os.Y) }";
    assert_joins(
        go,
        &[code],
        "package f_test import ( \"testing\" ) import ( s \"sort\" ) func F() { s.X() }",
    );
    let rust = question("rust", "use a::{b::{self, max}, C, D};\nfn f() {\n", "f()");
    let code = "use a::C; use a::b; fn max() {} fn f() {}";
    assert_joins(rust, &[code], &format!("use a::{{b::{{}}, D}}; {code}"));
}

#[test]
fn a_scripts_demonstration_goes_and_its_setup_stays() {
    for (language, setup, demonstration) in [
        (
            "python",
            "import sys\nT = []\n@cache\ndef f(n):\n  return T[n]\ndef fill():\n  T.append(1)\nfill()\nsys.setrecursionlimit(9)\n\
             for i in T:\n  T[i] = f(0)\nf = wrap(f)\ndef main():\n  print(1)",
            "n = int(input())\ny = g(n)\nprint(f(1))\nassert f(1)\nmain()\nif __name__ == '__main__':\n  x()\nelse:\n  y()",
        ),
        (
            "javascript",
            "const T = {};\nfunction f(n) { return /[\"(]/.test(T[n]) };\nT.a = 1\nglobalThis.f = f;",
            "const assert = require('assert'); const rl = open(process.stdin);\nrl.on('x', () => {\n})\n\
             const r = f(1)\nconsole.log(r);\nfor (const n of [1])\n  console.log(f(n))",
        ),
        (
            "ruby",
            "T = {}\ndef f(n)\n  T[n]\nend\nalias g f",
            "n = gets.to_i\np f(n)\n[1].each do |x|\nputs x\nend\nf 1",
        ),
        (
            "r",
            "f <- function(n) T[n]\nT <- 1:2\n`+.A` <- function(a, b) f(1)\nsetMethod('show', 'A', function(x) cat(f(1)))",
            "r <- f(1)\nprint(r)\nf(2)\nif (sys.nframe() == 0) {\n  g()\n}",
        ),
        (
            "bash",
            "set -u\nT=$(echo 1)\nf() {\n  case $1 in a) echo \"$T\" ;; esac\n}\nexport -f f",
            "read -r n\nr=$(f \"$n\")\necho \"$r\"\nif true; then\nf 1\nfi\nexit 0",
        ),
    ] {
        let tests = "const assert = 1\nf(1)";
        assert_joins(question(language, "", tests), &[&format!("{setup}\n{demonstration}")], setup);
    }
}

#[test]
fn a_main_stays_where_it_is_what_is_judged() {
    for (language, program, usage) in [
        ("cpp", "int f() {} int main() { f(); }", "f();"),
        ("go", "package main\nimport \"fmt\"\nfunc main() { fmt.X() }", "F()"),
        ("java", "public class Main { public static void main(String[] a) {} }", "f();"),
        ("python", "if __name__ == '__main__':\n  print(input())", "print(3)"),
    ] {
        assert_joins(Question { tests: None, ..question(language, "", "") }, &[program, usage], program);
    }
    let script = Question { tests: None, ..question("python", "", "") };
    assert_joins(script, &["def f():\n  input()", "f()"], "def f(): input() f()");
    assert_joins(
        question("go", "", "func TestM(t *testing.T) { main() }"),
        &["func main() {}"],
        "func main() {}",
    );
}

#[test]
fn the_block_is_chosen_by_what_the_problem_needs() {
    let python = question("python", "", "assert f(g(1))");
    for (blocks, expected) in [
        (&["def f(): 1", "def show(): f()\nshow()"][..], "def f(): 1"),
        (&["def f(): 1\nprint(f())", "def f(): 2"], "def f(): 2"),
        (&["def f(): 1", "def f(): ...\nf()"], "def f(): 1"),
        (&["def f(): 1\ndef g(): 1", "def g(): 2"], "def f(): 1 def g(): 2"),
        (
            &["import a\nN = 1", "def f(): h(N)", "def h(): 1\nN = h()"],
            "import a N = 1 def h(): 1 def f(): h(N)",
        ),
    ] {
        assert_joins(python, blocks, expected);
    }
    let cpp = question("cpp", "int f() {\n", "f()");
    for reply in [
        "```\nint f() { 1; }\n```\n```cpp\nint f();\nint main() {}\n```",
        "```c\nint f() { 1; }\n```\nprints\n```\n1\n```",
        "```cpp\r\nint f() { 1; }\r\n",
        "int f() { 1; }",
    ] {
        assert_eq!(join(cpp, reply).trim(), "int f() { 1; }", "{reply}");
    }
    assert_eq!(join_reply(cpp, &Default::default(), "  return 1;\n}", |_| true), None);
}

#[test]
fn any_text_is_accepted() {
    let pieces = [
        "{", "}", "(", ")", "\"", "'", "é", "\n", " ", ";", "#", "//", "/*", "\\", "f", "=", "def f", "end",
        "class A", "use a::", "import ", ",", "fn f()", "func f()", "\n```\n", "public ", "main",
    ];
    let mut seed = 1_usize;
    for language in ["bash", "cpp", "go", "java", "javascript", "python", "r", "ruby", "rust"] {
        for _ in 0..200 {
            let mut text = |count| -> String {
                let mut next = || {
                    seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                    pieces[(seed >> 33) % pieces.len()]
                };
                (0..count).map(|_| next()).collect()
            };
            let (prompt, tests, code) = (text(4), text(3), text(30));
            let reply = format!("```{language}\n{code}");
            assert!(
                join_reply(question(language, &prompt, &tests), &Default::default(), &reply, |_| true)
                    .is_some()
            );
        }
    }
}

#[test]
fn a_kept_analysis_serves_only_the_same_kind_of_question() {
    let completion = question("python", "import math\n\ndef f():\n", "assert f()");
    let whole = Question { is_whole_program: true, ..completion };
    let reply = "```python\ndef f():\n    return 1\n```";
    let latest = LatestAnalysis::default();
    for question in [completion, whole, whole, completion] {
        let joined = join_reply(question, &latest, reply, |_| true).unwrap();
        assert_eq!(joined.contains("import math"), !question.is_whole_program, "{joined}");
    }
}
