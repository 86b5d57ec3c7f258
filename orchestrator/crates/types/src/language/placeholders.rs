//! The placeholders, such as `{heap_mib}`, that a language's commands, file name and variables may contain.

use super::java::JavaClasses;

/// The values of these follow from a run's limits and its tier.
pub(super) const SANDBOX_PLACEHOLDERS: [&str; 5] =
    ["{heap_mib}", "{stack_kib}", "{thread_stack_kib}", "{cpus}", "{support}"];

/// The values of these follow from a run's code.
pub(super) const CLASS_PLACEHOLDERS: [&str; 2] = ["{public_class}", "{main_class}"];

/// In a language's `tests.end`, this stands for the random text that shows that the tests ran to their end.
pub const END_MARK_PLACEHOLDER: &str = "{end_mark}";

/// `ClassPlaceholders` holds the names of one program's classes. It is empty if the language does not use them.
#[derive(Debug, Clone, Default)]
pub struct ClassPlaceholders(pub(super) Option<JavaClasses>);

impl ClassPlaceholders {
    /// Returns `text` with `{public_class}` and `{main_class}` filled in.
    pub fn fill(&self, text: &str) -> String {
        let Some(classes) = &self.0 else { return text.into() };
        let [public_class, main_class] = CLASS_PLACEHOLDERS;
        text.replace(public_class, &classes.public).replace(main_class, &classes.main)
    }
}

/// `SandboxPlaceholders` holds the facts about a sandbox from which the remaining placeholders are filled in.
#[derive(Debug)]
pub struct SandboxPlaceholders<'a> {
    pub memory_mib: u32,
    pub stack_mib: u32,
    pub cpus: f64,
    /// This is the directory in the sandbox that has Flashpan's own files, such as `harness.py`.
    pub support_dir: &'a str,
}

impl SandboxPlaceholders<'_> {
    /// Returns `text` with the sizes, the number of CPUs and the support directory filled in.
    pub fn fill(&self, mut text: String) -> String {
        if !text.contains('{') {
            return text;
        }
        // A language's runtime needs some of the memory and some of the stack for itself.
        let heap_mib = self.memory_mib - (self.memory_mib / 4).min(96);
        let stack_kib = self.stack_mib * 896;
        // The JVM refuses a stack above 1 GiB, and takes many times a stack's size to report its overflow.
        let max_thread_stack_kib = if self.stack_mib > 64 { 1 << 20 } else { self.memory_mib * 32 };
        let values = [
            heap_mib.to_string(),
            stack_kib.to_string(),
            stack_kib.min(max_thread_stack_kib).to_string(),
            self.cpus.ceil().to_string(),
            self.support_dir.into(),
        ];
        for (placeholder, value) in SANDBOX_PLACEHOLDERS.iter().zip(values) {
            text = text.replace(placeholder, &value);
        }
        text
    }
}
