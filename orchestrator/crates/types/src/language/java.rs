//! The names in a Java source that its file and its command must have.

use std::sync::LazyLock;

use regex::Regex;

const USUAL: &str = "Main";
const MAX_NAME: usize = 200;

/// Comments and literals come first, so that nothing in them counts.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let skipped = r#"//[^\n]*|(?s:/\*.*?\*/|"""(?:\\.|[^\\])*?""")|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"#;
    Regex::new(&format!(r"{skipped}|[\w$][\w$.]*|[{{}}();=]")).expect("the pattern is fixed")
});

/// The public top-level class, and in full the class that has `main`.
pub fn classes(code: &str) -> [String; 2] {
    let (mut package, mut public, mut main, mut first) = (None, None, None, None);
    // Each open brace, with the class that it opened, if any.
    let (mut open, mut declared, mut is_public) = (Vec::<Option<&str>>::new(), None, false);
    let mut before = ["", ""];
    for token in TOKEN.find_iter(code).map(|found| found.as_str()).filter(|token| !token.starts_with('/')) {
        let is_name =
            token.len() <= MAX_NAME && token.starts_with(|c: char| c.is_alphabetic() || "_$".contains(c));
        match (before, token) {
            // These braces are an annotation's.
            ([_, "(" | "="], "{") => open.push(None),
            (_, "{") => {
                open.push(declared.take());
                is_public = false;
            }
            (_, "}") => drop(open.pop()),
            (_, "public") => is_public = true,
            (_, ";") => (declared, is_public) = (None, false),
            ([_, "package"], _) if is_name && open.is_empty() => package = Some(token),
            ([_, "class" | "interface" | "enum" | "record"], _) if is_name && !token.contains('.') => {
                declared = Some(token);
                first = first.or(declared);
                public = public.or(declared.filter(|_| is_public && open.is_empty()));
            }
            (["void", "main"], "(") if open.len() < 8 => {
                let name = open.iter().copied().collect::<Option<Vec<_>>>().filter(|names| !names.is_empty());
                if name.as_deref() == public.as_ref().map(std::slice::from_ref) || main.is_none() {
                    main = name.or(main);
                }
            }
            _ => {}
        }
        before = [before[1], token];
    }
    let main = main.map_or_else(|| public.or(first).unwrap_or(USUAL).to_owned(), |names| names.join("$"));
    [public.unwrap_or(USUAL).into(), package.map_or(main.clone(), |package| format!("{package}.{main}"))]
}

#[cfg(test)]
mod tests {
    use super::classes;

    const MAIN: &str = "public static void main(String[] a) {}";

    #[test]
    fn the_file_follows_the_public_class_and_the_command_follows_main() {
        for (code, expected) in [
            (format!("public final class Solution {{ {MAIN} }}"), ["Solution", "Solution"]),
            (format!("class A {{ public class B {{}} }} class C {{ {MAIN} }}"), ["Main", "C"]),
            (format!("package a.b; public class A {{ static class B {{ {MAIN} }} }}"), ["A", "a.b.A$B"]),
            (format!("class A {{ {MAIN} }} public class B {{ {MAIN} }}"), ["B", "B"]),
            (
                format!("/* public class X {{ */ class A {{ char c = '}}'; String s = \"}}\"; {MAIN} }}"),
                ["Main", "A"],
            ),
            ("public @A({1}) @B(c = {2}) class Foo {}".into(), ["Foo", "Foo"]),
            ("}} public class".into(), ["Main", "Main"]),
        ] {
            assert_eq!(classes(&code), expected, "{code}");
        }
    }
}
