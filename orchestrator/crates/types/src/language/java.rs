//! Finds the class names in a Java source that decide its file's name and the command that runs it.

use std::sync::LazyLock;

use regex::Regex;

const DEFAULT_CLASS: &str = "Main";
const MAX_NAME_BYTES: usize = 200;

/// This matches one token. Comments and literals are matched first, so that nothing inside them counts.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    let skipped = r#"//[^\n]*|(?s:/\*.*?\*/|"""(?:\\.|[^\\])*?""")|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"#;
    Regex::new(&format!(r"{skipped}|[\w$][\w$.]*|[{{}}();=]")).expect("the pattern is fixed")
});

/// `JavaClasses` names the two classes of a program that its commands need.
#[derive(Debug, Clone)]
pub struct JavaClasses {
    /// This is the public top-level class, after which the file must be named.
    pub public: String,
    /// This is the fully qualified name of the class that has `main`.
    pub main: String,
}

/// Scans `code` for its classes. A class that cannot be found is taken to be `Main`.
pub fn find_classes(code: &str) -> JavaClasses {
    let mut package = None;
    let mut first_class = None;
    let mut public = None;
    // This is the class that has `main`, preceded by the classes that enclose it.
    let mut main = None;
    // This has an entry for each open brace, with the class that the brace opened, if any.
    let mut open_braces: Vec<Option<&str>> = Vec::new();
    // This class has been named, and its brace has yet to come.
    let mut declared = None;
    let mut is_public = false;
    let mut previous_tokens = ["", ""];
    for token in TOKEN.find_iter(code).map(|found| found.as_str()).filter(|token| !token.starts_with('/')) {
        let is_name = token.len() <= MAX_NAME_BYTES
            && token.starts_with(|c: char| c.is_alphabetic() || "_$".contains(c));
        match (previous_tokens, token) {
            // These braces are an annotation's.
            ([_, "(" | "="], "{") => open_braces.push(None),
            (_, "{") => {
                open_braces.push(declared.take());
                is_public = false;
            }
            (_, "}") => {
                open_braces.pop();
            }
            (_, "public") => is_public = true,
            (_, ";") => {
                declared = None;
                is_public = false;
            }
            ([_, "package"], _) if is_name && open_braces.is_empty() => package = Some(token),
            ([_, "class" | "interface" | "enum" | "record"], _) if is_name && !token.contains('.') => {
                declared = Some(token);
                first_class = first_class.or(declared);
                if is_public && open_braces.is_empty() {
                    public = public.or(declared);
                }
            }
            (["void", "main"], "(") if open_braces.len() < 8 => {
                let name =
                    open_braces.iter().copied().collect::<Option<Vec<_>>>().filter(|names| !names.is_empty());
                if name.as_deref() == public.as_ref().map(std::slice::from_ref) || main.is_none() {
                    main = name.or(main);
                }
            }
            _ => {}
        }
        previous_tokens = [previous_tokens[1], token];
    }
    let main = main
        .map_or_else(|| public.or(first_class).unwrap_or(DEFAULT_CLASS).to_owned(), |names| names.join("$"));
    JavaClasses {
        public: public.unwrap_or(DEFAULT_CLASS).into(),
        main: package.map_or(main.clone(), |package| format!("{package}.{main}")),
    }
}

#[cfg(test)]
mod tests {
    const MAIN: &str = "public static void main(String[] a) {}";

    fn classes(code: &str) -> [String; 2] {
        let found = super::find_classes(code);
        [found.public, found.main]
    }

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
