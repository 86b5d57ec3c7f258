//! Decides which of a problem's files the sample gets. The tests get them all.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use crate::TestCode;
use crate::answer_files::holds_answers;
use crate::source::words;

/// Tests that have one of these words write or read files, so each side is sent the other's changes.
const FILE_WORDS: &str = "open os tempfile tmp_path tmpdir tmp_path_factory pathlib shutil glob sqlite3 zipfile \
    tarfile exists isfile isdir listdir scandir makedirs mkdir chdir getsize unlink rmdir to_csv read_csv to_excel \
    read_excel to_json read_json savetxt loadtxt savefig imread imwrite load_workbook";

/// `ProblemFiles` is a problem's files, sorted by who may see them.
pub(super) struct ProblemFiles<'a> {
    files: &'a [(String, Vec<u8>)],
    /// The sample only gets one of these paths if the tests pass it as an argument.
    pub withheld: Vec<&'a str>,
    /// These are the names of all the modules among the files, and of those that the sample has too.
    pub modules: Vec<String>,
    pub common_modules: Vec<String>,
    /// This is the code of the modules that the sample does not have.
    pub test_modules: String,
}

impl<'a> ProblemFiles<'a> {
    pub fn new(problem: &TestCode<'a>, tests: &str) -> ProblemFiles<'a> {
        let mut sorted = ProblemFiles {
            files: problem.files,
            withheld: Vec::new(),
            modules: Vec::new(),
            common_modules: Vec::new(),
            test_modules: String::new(),
        };
        for (path, content) in problem.files {
            let is_withheld = is_for_tests_alone(path, problem.prompt, tests);
            if is_withheld {
                sorted.withheld.push(path);
            }
            let Some(module) = path.strip_suffix(".py") else { continue };
            let module = module.trim_end_matches("/__init__").replace('/', ".");
            if is_withheld {
                sorted.test_modules += &format!("\n{}", String::from_utf8_lossy(content));
            } else {
                sorted.common_modules.push(module.clone());
            }
            sorted.modules.push(module);
        }
        sorted
    }

    /// Returns the files that the sample starts with.
    pub fn for_sample(&self) -> Vec<(String, Vec<u8>)> {
        self.files.iter().filter(|(path, _)| !self.withheld.contains(&&**path)).cloned().collect()
    }

    /// Says whether the two sides' files must be kept alike, given the masked tests.
    pub fn are_mirrored(&self, masked: &str) -> bool {
        static KNOWN: LazyLock<BTreeSet<&str>> = LazyLock::new(|| FILE_WORDS.split(' ').collect());
        let has_withheld_data = self.withheld.iter().any(|path| !path.ends_with(".py"));
        has_withheld_data || words(masked).any(|(_, word)| KNOWN.contains(word))
    }
}

/// Says whether a file holds tests or answers, or data that the tests expect as it is, and the prompt does not speak of it.
fn is_for_tests_alone(path: &str, prompt: &str, tests: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    let top = path.split('/').next().unwrap_or(path).trim_end_matches(".py");
    if prompt.contains(name) {
        return false;
    }
    if holds_answers(path) {
        return true;
    }
    // These names also suit a sample's input or library, so they count only if the tests use the file.
    let is_used = tests.contains(name) || tests.contains(top);
    if is_used && regex!("(?i)test|case|output|result|label|want|correct|key").is_match(path) {
        return true;
    }
    if path.ends_with(".py") {
        return regex!(
            r"(?i)(?:^|/)(?:tests?/.*|tests?(?:_[^/]*)?|[^/]*_tests?|conftest|ref|check\w*|grade\w*)\.py$"
        )
        .is_match(path);
    }
    let is_input = regex!(r"(?i)^(?:input|config|settings)[_\d]*\.|\.in$").is_match(name);
    !is_input && is_spelled(tests, path) && expects_content(tests) && !prompt.contains(&format!("{top}/"))
}

/// Says whether tests take what they read for an expected value or a table of cases. If they only work something out
/// from it, as in `total() == sum(map(int, open("data.csv")))`, the sample must read it too.
fn expects_content(tests: &str) -> bool {
    // A function that is given nothing can only have the content from the file.
    let tests = regex!(r"assert[A-Za-z]*[ (][A-Za-z0-9_]+\(\) *(?:==|,)").replace_all(tests, "");
    let is_taken_as_read = regex!(
        r"(?:==|Equal\(.*,|(?i:expect|want|answer|case|test)[a-z_]* *=) *(?:int\(|float\()?(?:open\(|Path\(|[a-z_.]*(?:load|read)[a-z_]*\()|\.read[a-z_]*\(\)[a-z.()]* *==|cmp\("
    );
    let is_table =
        regex!(r#"for .*(?:expect|want|answer|out)[a-z_]*\)? in |(?:expect|want|answer|out)[a-z_]*["']\]"#);
    is_taken_as_read.is_match(&tests)
        || (is_table.is_match(&tests) && regex!(r"(?:open|load|read)[a-z_]*\(").is_match(&tests))
}

/// Says whether tests spell a file's name, its directory, or its ending in a pattern.
fn is_spelled(tests: &str, path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    let follows = |starts: &str, text: &str, ends: &str| {
        tests.match_indices(text).any(|(at, _)| {
            tests[..at].ends_with(|letter| starts.contains(letter))
                && tests[at + text.len()..].starts_with(|letter| ends.contains(letter))
        })
    };
    follows("'\"/", name, "'\"")
        || path.split_once('/').is_some_and(|(top, _)| follows("'\"/", top, "'\"/"))
        || name.rfind('.').is_some_and(|dot| follows("'\"}*", &name[dot..], "'\""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tests_and_answers_are_withheld_unless_the_prompt_names_them() {
        let tests = "cases = load('cases.json'); open('data.txt'); open(f'runs/{n}'); open(f'{n}.dat'); open('table.csv')";
        for (path, is_withheld) in [
            ("expected/1.txt", true),
            ("tests/helpers.py", true),
            ("test_more.py", true),
            ("cases.json", true),
            ("test_image.png", false),
            ("data.txt", true),
            ("runs/1", true),
            ("1.dat", true),
            ("a.txt", false),
            ("table.csv", false),
            ("models.py", false),
            ("answers.csv", false),
        ] {
            assert_eq!(
                is_for_tests_alone(path, "Grade answers.csv by table.csv.", tests),
                is_withheld,
                "{path}"
            );
        }
        assert!(!is_for_tests_alone("input.txt", "", "assert total() == len(open('input.txt').read())"));
        assert!(!is_for_tests_alone("data.txt", "", "assert total('data.txt') == 3"));
    }

    #[test]
    fn data_is_withheld_only_if_the_tests_expect_it_as_it_is() {
        for (tests, is_withheld) in [
            ("assert f(1) == open('data.txt').read()", true),
            ("assert open('data.txt').read().strip() == f(1)", true),
            ("self.assertEqual(f(1), np.loadtxt('data.txt'))", true),
            ("with open('data.txt') as file:\n    expected = json.load(file)", true),
            ("for given, want in json.load(open('data.txt')): assert f(given) == want", true),
            ("for row in json.load(open('data.txt')): assert f(row['in']) == row['out']", true),
            ("assert total(2) == 2 * sum(map(int, open('data.txt')))", false),
            ("expected = max(open('data.txt'))", false),
            ("assert settings() == json.load(open('data.txt'))", false),
        ] {
            assert_eq!(is_for_tests_alone("data.txt", "", tests), is_withheld, "{tests}");
        }
    }

    #[test]
    fn files_are_mirrored_for_tests_that_only_remove_one() {
        let files = ProblemFiles {
            files: &[],
            withheld: Vec::new(),
            modules: Vec::new(),
            common_modules: Vec::new(),
            test_modules: String::new(),
        };
        assert!(files.are_mirrored("store = Store(path)\nos.remove(path)"));
        assert!(!files.are_mirrored("costs.remove(1)"));
    }
}
