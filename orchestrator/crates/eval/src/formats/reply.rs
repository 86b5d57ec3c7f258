//! Fitting whole functions, as chat models write them, to a prompt that has already opened one.

use std::sync::LazyLock;

use regex::Regex;

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is fixed")
}

/// The prompt's imports and helpers stay, and the reply's function replaces the prompt's.
pub fn python(prompt: &str, code: &str) -> String {
    let (futures, rest): (Vec<_>, Vec<_>) =
        code.split_inclusive('\n').partition(|line| line.starts_with("from __future__ import "));
    let is_body =
        rest.iter().find(|line| !line.trim().is_empty()).is_some_and(|line| line.starts_with([' ', '\t']));
    let joint = match prompt.trim_end() {
        "" => "",
        open if open.ends_with(':') && !is_body => "\n        pass\n",
        _ => "\n",
    };
    [&futures.concat(), prompt.trim_end(), joint, &rest.concat()].concat()
}

/// The prompt's other functions that `tests` call and a whole `solution` lacks, after the prompt's imports.
pub fn helpers(prompt: &str, entry_point: &str, tests: &str, solution: &str) -> String {
    let prompt = format!("\n{prompt}");
    let mut parts = prompt.split("\ndef ");
    let imports = parts.next().unwrap_or_default();
    let is_missing = |part: &&str| {
        let call = part.split_inclusive('(').next().unwrap_or_default();
        call != format!("{entry_point}(")
            && tests.contains(call)
            && !solution.contains(&format!("def {call}"))
    };
    let missing: String = parts.filter(is_missing).map(|part| format!("\ndef {part}")).collect();
    if missing.is_empty() { missing } else { format!("\n{imports}{missing}") }
}

/// The name of the function that this line starts to define.
fn defined(line: &str) -> Option<&str> {
    static DEFINITION: LazyLock<Regex> = LazyLock::new(|| {
        pattern(
            r"^\s*(?:(?:const|let|var)\s+(\w+)\s*=\s*(?:async\s*)?(?:\(|function|\w+\s*=>)|\w[\w\s<>\[\],:&*?]*?[\s>&*](\w+)\s*(?:<[^()]*>)?\()",
        )
    });
    let is_statement =
        ["return ", "else ", "new ", "throw "].iter().any(|word| line.trim_start().starts_with(word));
    DEFINITION.captures(line).filter(|_| !is_statement).map(|found| found.extract::<1>().1[0])
}

/// For languages with braces. Some benchmarks' tests start by closing the function, and then close any class.
pub fn braced(prompt: &str, code: &str, tests: &str) -> String {
    static CLASS: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"(?m)^(?:public )?(?:final )?(class (?:Solution|Problem)(?-u:\b))"));
    let opener = prompt.trim_end().rfind('\n').map_or(0, |end| end + 1);
    let name = defined(&prompt[opener..]).filter(|_| prompt.trim_end().ends_with('{'));
    if name.is_none() || !code.lines().any(|line| defined(line) == name) {
        return [prompt, code].concat();
    }
    let (class, mut code) = (CLASS.find(prompt), without_package(code));
    let has_own_class = class.is_some() && CLASS.is_match(&code);
    let mut kept = &prompt[..opener];
    if let Some(class) = class.filter(|_| has_own_class) {
        (kept, code) = (&prompt[..class.start()], CLASS.replace(&code, class.as_str()).into_owned());
    }
    if tests.trim_start().starts_with('}') {
        for _ in 0..=u8::from(has_own_class) {
            code.truncate(code.rfind('}').unwrap_or(code.len()));
        }
    } else if class.is_some() && !has_own_class {
        code += "\n}";
    }
    [kept, &code].concat()
}

/// The problem has the `package` line.
pub fn without_package(code: &str) -> String {
    code.split_inclusive('\n').filter(|line| !line.starts_with("package ")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_whole_function_takes_the_place_of_the_open_one() {
        let java = "import a;\nclass Solution {\n  public List<Long> f(int a) {\n";
        for (prompt, code, tests, program) in [
            ("// doc\nconst f = (a) => {\n", "function f(b) { 1 }", "", "// doc\nfunction f(b) { 1 }"),
            ("function f(a){\n", "const f = a => 1", "", "const f = a => 1"),
            (
                "#include<a>\nint f(string a){\n",
                "int f(const string& a) { 1 }",
                "}",
                "#include<a>\nint f(const string& a) { 1 ",
            ),
            ("int f(int a){\n", "  return f(a - 1);\n}", "", "int f(int a){\n  return f(a - 1);\n}"),
            ("func F(a int) int {\n", "package main\nfunc F(a int) int {}", "", "func F(a int) int {}"),
            (java, "int f() {}", "", "import a;\nclass Solution {\nint f() {}\n}"),
            (java, "public class Solution {\nint f() {}}", "", "import a;\nclass Solution {\nint f() {}}"),
            (java, "class Problem {\nint f() {}}", "}", "import a;\nclass Solution {\nint f() {"),
        ] {
            assert_eq!(braced(prompt, code, tests), program);
        }
    }
}
