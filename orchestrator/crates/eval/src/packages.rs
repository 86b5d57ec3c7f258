//! Chooses an image that has the Python packages that a program imports.

use std::sync::{Arc, LazyLock};

use flashpan_image::BASE;
use flashpan_types::language::Language;
use regex::Regex;

const DATASCIENCE: &str = "datascience";

/// Returns `language`, with the `datascience` image in place of the base image if `code` imports one of its packages.
///
/// Other harnesses have these packages, so a sample that uses one must not fail for want of it.
pub fn with_image_for_imports(language: &Arc<Language>, code: &str) -> Arc<Language> {
    let mut language = Arc::clone(language);
    if needs_datascience(&language, code) {
        Arc::make_mut(&mut language).image = DATASCIENCE.into();
    }
    language
}

/// Does as [`with_image_for_imports`], in place.
pub(crate) fn choose_image_for_imports(language: &mut Language, code: &str) {
    if needs_datascience(language, code) {
        language.image = DATASCIENCE.into();
    }
}

fn needs_datascience(language: &Language, code: &str) -> bool {
    static IMPORT: LazyLock<Regex> = LazyLock::new(|| {
        let names = "pandas|scipy|sympy|mpmath|sklearn|matplotlib|PIL";
        // Tests may lean on a sample's import of pandas, and must then have their own.
        let uses =
            r"(?-u:\b)(?:pd\.(?:DataFrame|Series|Timestamp|testing|isna)|assert_(?:frame|series)_equal)";
        Regex::new(&format!(
            r"(?m)(?:^|[;:])[ \t]*(?:import|from)[ \t]+(?:[\w. ]+,[ \t]*)*(?:{names})(?-u:\b)|{uses}"
        ))
        .expect("the pattern is fixed")
    });
    matches!(&*language.name, "python" | "pytest") && language.image == BASE && IMPORT.is_match(code)
}
