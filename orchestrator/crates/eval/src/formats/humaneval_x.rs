//! HumanEval-X, whose harness puts each language's program together in its own way.

use std::sync::LazyLock;

use flashpan_types::language::Language;
use flashpan_types::policy::InvalidRequest;
use regex::Regex;

use super::{Format, Problem, task};
use crate::{Row, invalid};

const CPP_HEADERS: [&str; 9] =
    ["stdlib.h", "algorithm", "math.h", "stdio.h", "vector", "string", "climits", "cstring", "iostream"];
const GO_PACKAGES: [&str; 10] =
    ["math", "strings", "fmt", "strconv", "time", "bytes", "regexp", "sort", "math/rand", "crypto/md5"];

pub fn parse(row: &Row) -> Result<Problem, InvalidRequest> {
    let Some((language, _)) = task(row)?
        .to_ascii_lowercase()
        .split_once('/')
        .map(|(one, other)| (one.to_owned(), other.to_owned()))
    else {
        return Err(invalid(
            "a HumanEval-X `task_id` starts with its language, as in \"Java/0\"; correct it",
        ));
    };
    let mut problem = Problem::with_tests(Format::HumanevalX, 5.0, row.need("test")?)?;
    problem.prompt = row.need("prompt")?;
    match &*language {
        "go" => {
            problem.prompt = problem.prompt.replacen(&row.text("import")?, "", 1);
            problem.head = row.need::<String>("test_setup")? + "\n";
        }
        "rust" if !problem.prompt.contains("\nfn ") => {
            problem.prompt.insert_str(0, &row.text("declaration")?)
        }
        _ => {}
    }
    Ok(Problem { language: Some(language), ..problem })
}

/// A Python completion ends at its first line that is not indented.
pub fn body<'a>(language: &str, completion: &'a str) -> &'a str {
    let is_inside =
        |line: &&str| language != "python" || line.starts_with([' ', '\t']) || line.trim().is_empty();
    &completion[..completion.split_inclusive('\n').take_while(is_inside).map(str::len).sum()]
}

/// Adds what the harness would to a whole program, of which `own` is the sample's part.
pub fn complete(language: &mut Language, head: &str, own: &str, program: String) -> String {
    match &*language.name {
        "cpp" => {
            if let Some(words) = &mut language.compile {
                words
                    .iter_mut()
                    .filter(|word| word.starts_with("-std="))
                    .for_each(|word| *word = "-std=c++11".into());
                words.extend(
                    ["-lcrypto", "-lssl"]
                        .map(String::from)
                        .into_iter()
                        .filter(|_| program.contains("openssl/")),
                );
            }
            CPP_HEADERS.map(|header| format!("#include<{header}>\n")).concat() + &program
        }
        "go" => {
            let is_needed = |package: &&str| {
                let name = package.rsplit('/').next().unwrap_or(package);
                !program.contains(&format!("\"{package}\"")) && own.contains(&format!("{name}."))
            };
            let imports: String = GO_PACKAGES
                .into_iter()
                .filter(is_needed)
                .map(|package| format!("import \"{package}\"\n"))
                .collect();
            [head, &imports, program.strip_prefix(head).unwrap_or(&program)].concat()
        }
        "java" => {
            language.run.retain(|word| word != "-ea");
            program
        }
        "rust" => {
            // Its tests were written for rand 0.4, which took two bounds and not a range.
            static BOUNDS: LazyLock<Regex> = LazyLock::new(|| {
                Regex::new(r"gen_range\(([^,()]+),\s*([^,()]+)\)").expect("the pattern is fixed")
            });
            BOUNDS.replace_all(&program, "gen_range($1..$2)").into_owned()
        }
        _ => program,
    }
}
