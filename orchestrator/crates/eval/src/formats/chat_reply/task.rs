//! Works out what a problem needs from a reply.

use std::collections::HashSet;
use std::ops::Deref;
use std::sync::{Arc, Mutex};

use flashpan_bridge::regex;
use flashpan_bridge::source::words;
use flashpan_host::lock;

use super::Question;
use super::outline::{Braces, Item, Kind, Syntax, outline};

/// An analysis is kept only if the prompt and the tests have at most this many bytes, since it is several times larger.
pub const MAX_KEPT_QUESTION_BYTES: usize = 16 << 10;

/// A `Task` is a question, analysed.
#[derive(Debug)]
pub struct Task<'a> {
    pub question: Question<'a>,
    analysis: Arc<Analysis>,
}

/// `LatestAnalysis` keeps the analysis of one problem's latest question, which its next reply usually has too.
#[derive(Debug, Default)]
pub struct LatestAnalysis(Mutex<Option<Arc<Analysis>>>);

/// An `Analysis` is what follows from a question, whatever the reply.
#[derive(Debug)]
pub struct Analysis {
    /// This and `is_whole_program` are all that can differ between the questions of one problem.
    language: String,
    is_whole_program: bool,
    pub syntax: Syntax,
    /// These are the prompt's items, without the open one.
    pub prompt: Vec<Item>,
    /// This is the prompt's last item, if a completion would continue it.
    pub open: Option<Item>,
    /// These name the entry point, the open item and its open method. An answer defines one of them.
    pub targets: Vec<String>,
    /// These are the targets, and the words of the tests that the tests do not define.
    pub wanted: HashSet<String>,
    pub defined_by_tests: HashSet<String>,
    /// The tests close this many blocks that they do not open.
    pub closed_by_tests: usize,
}

impl Deref for Task<'_> {
    type Target = Analysis;

    fn deref(&self) -> &Analysis {
        &self.analysis
    }
}

impl Analysis {
    fn new(question: Question<'_>) -> Analysis {
        let syntax = Syntax::of(question.language);
        let mut prompt = outline(syntax, question.prompt);
        let mut open = prompt.pop_if(|item| is_open(syntax, item));
        let open_method = open.as_ref().and_then(|item| item.body(syntax)?.members.pop());
        let names = open_method.iter().chain(&open).filter(|item| item.is_definition());
        let names = names.map(Item::identifier).chain(question.entry_point);
        let targets: Vec<String> = names.map(String::from).collect();
        if question.is_whole_program {
            prompt.clear();
            open = None;
        }

        let tests = question.tests.unwrap_or_default();
        // Where names can be redefined, tests may assign to a variable that is the sample's.
        let is_own = |item: &Item| {
            item.is_definition() || (item.kind == Kind::Variable && !syntax.allows_redefinition())
        };
        let defined_by_tests: HashSet<_> =
            outline(syntax, tests).into_iter().filter(is_own).map(|item| item.name).collect();
        let masked_tests = syntax.mask(tests);
        // Most mentions of `main` are a main guard, `unittest.main()` or the tests' own `main`.
        let is_main_called =
            regex!(r"(?m)(?:^|[^.\w\s*]|assert|await|return)\s*main(?-u:\b)|[A-Z]\w*\.main\(")
                .is_match(tests);
        let is_wanted =
            |word: &&str| !defined_by_tests.contains(*word) && (*word != "main" || is_main_called);
        let mut wanted: HashSet<_> =
            words(tests).map(|(_, word)| word).filter(is_wanted).map(String::from).collect();
        wanted.extend(targets.iter().cloned());
        if question.entry_point.is_some() {
            // A harness looks for the entry point in this class too.
            wanted.insert("Solution".into());
        }

        let closed_by_tests = match syntax {
            Syntax::Python => 0,
            Syntax::Ruby => usize::from(masked_tests.split_whitespace().next() == Some("end")),
            Syntax::Java | Syntax::C | Syntax::Rust => Braces::of(&masked_tests).unopened,
            _ => usize::from(masked_tests.trim_start().starts_with('}')),
        };
        Analysis {
            language: question.language.into(),
            is_whole_program: question.is_whole_program,
            syntax,
            prompt,
            open,
            targets,
            wanted,
            defined_by_tests,
            closed_by_tests,
        }
    }
}

impl<'a> Task<'a> {
    /// Analyses a question, unless its problem's `latest` analysis fits it.
    pub fn new(question: Question<'a>, latest: &LatestAnalysis) -> Task<'a> {
        let fits = |kept: &Arc<Analysis>| {
            kept.language == question.language && kept.is_whole_program == question.is_whole_program
        };
        let kept = lock(&latest.0).clone().filter(fits);
        let analysis = kept.unwrap_or_else(|| Arc::new(Analysis::new(question)));
        if question.prompt.len() + question.tests.map_or(0, str::len) <= MAX_KEPT_QUESTION_BYTES {
            *lock(&latest.0) = Some(Arc::clone(&analysis));
        }
        Task { question, analysis }
    }

    /// Says whether the code is judged by calls, so that it is not run as a program.
    pub fn is_called(&self) -> bool {
        self.question.tests.is_some()
    }

    pub fn is_target(&self, item: &Item) -> bool {
        self.targets.iter().any(|name| name == item.identifier())
    }

    /// Says whether the tests refer to this item. A name in R or Bash may be several words.
    pub fn is_wanted(&self, item: &Item) -> bool {
        !item.name.is_empty() && words(item.identifier()).all(|(_, word)| self.wanted.contains(word))
            || self.is_target(item)
    }
}

/// Says whether a completion would continue this item, which is the prompt's last.
fn is_open(syntax: Syntax, item: &Item) -> bool {
    match syntax {
        // A function with only a docstring is complete, and nothing shows that it was not meant to be.
        Syntax::Python => {
            item.is_definition() || item.masked.contains(":\n") || item.masked.trim_end().ends_with(':')
        }
        Syntax::Ruby => {
            item.is_definition()
                && !regex!(r"(?:(?-u:\b)end|\})\s*$|^\s*def [^\n=(]*(?:\([^)]*\))? +=").is_match(&item.masked)
        }
        _ => Braces::of(&item.masked).unclosed > 0,
    }
}
