//! Joins a whole function, as a chat model writes it, to a prompt that has already opened that function.

use std::sync::LazyLock;

use regex::Regex;

fn compile_regex(text: &str) -> Regex {
    Regex::new(text).expect("the pattern is fixed")
}

/// Joins Python code to its prompt. The prompt's imports and helpers stay, and the reply's function replaces the
/// prompt's.
pub fn join_python(prompt: &str, code: &str) -> String {
    let (future_imports, rest): (Vec<_>, Vec<_>) =
        code.split_inclusive('\n').partition(|line| line.starts_with("from __future__ import "));
    let is_body =
        rest.iter().find(|line| !line.trim().is_empty()).is_some_and(|line| line.starts_with([' ', '\t']));
    let separator = match prompt.trim_end() {
        "" => "",
        open if open.ends_with(':') && !is_body => "\n        pass\n",
        _ => "\n",
    };
    [&future_imports.concat(), prompt.trim_end(), separator, &rest.concat()].concat()
}

/// Returns the prompt's other functions that `tests` call and that a whole `solution` lacks, preceded by the prompt's
/// imports.
pub fn missing_helpers(prompt: &str, entry_point: &str, tests: &str, solution: &str) -> String {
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

/// Returns the name of the function that this line starts to define, if it starts one.
fn function_defined_by(line: &str) -> Option<&str> {
    static DEFINITION: LazyLock<Regex> = LazyLock::new(|| {
        compile_regex(
            r"^\s*(?:(?:const|let|var)\s+(\w+)\s*=\s*(?:async\s*)?(?:\(|function|\w+\s*=>)|\w[\w\s<>\[\],:&*?]*?[\s>&*](\w+)\s*(?:<[^()]*>)?\()",
        )
    });
    let is_statement =
        ["return ", "else ", "new ", "throw "].iter().any(|word| line.trim_start().starts_with(word));
    DEFINITION.captures(line).filter(|_| !is_statement).map(|found| found.extract::<1>().1[0])
}

/// Joins code to its prompt in a language with braces.
///
/// Some benchmarks' `tests` start by closing the function and then close any class, so those braces are taken off the
/// code.
pub fn join_braced(prompt: &str, code: &str, tests: &str) -> String {
    static CLASS: LazyLock<Regex> =
        LazyLock::new(|| compile_regex(r"(?m)^(?:public )?(?:final )?(class (?:Solution|Problem)(?-u:\b))"));
    let last_line_start = prompt.trim_end().rfind('\n').map_or(0, |end| end + 1);
    let name = function_defined_by(&prompt[last_line_start..]).filter(|_| prompt.trim_end().ends_with('{'));
    if name.is_none() || !code.lines().any(|line| function_defined_by(line) == name) {
        return [prompt, code].concat();
    }
    let class = CLASS.find(prompt);
    let mut code = without_package(code);
    let reply_has_class = class.is_some() && CLASS.is_match(&code);
    let mut prompt_start = &prompt[..last_line_start];
    if reply_has_class && let Some(class) = class {
        // The reply's class replaces the prompt's, under the name that the tests use.
        prompt_start = &prompt[..class.start()];
        code = CLASS.replace(&code, class.as_str()).into_owned();
    }
    if tests.trim_start().starts_with('}') {
        let braces_closed_by_tests = if reply_has_class { 2 } else { 1 };
        for _ in 0..braces_closed_by_tests {
            code.truncate(code.rfind('}').unwrap_or(code.len()));
        }
    } else if class.is_some() && !reply_has_class {
        code += "\n}";
    }
    [prompt_start, &code].concat()
}

/// Returns the code without its `package` line, because the problem supplies that line.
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
            assert_eq!(join_braced(prompt, code, tests), program);
        }
    }
}
