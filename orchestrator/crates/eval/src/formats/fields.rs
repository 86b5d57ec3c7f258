//! The names that datasets give to an id and to a sample's code.

use flashpan_types::policy::{InvalidRequest, quote};

use crate::{Row, invalid};

const MAX_ID: usize = 1024;
const IDS: [&str; 5] = ["task_id", "question_id", "problem_id", "name", "id"];

/// Each with whether it is a whole program, as opposed to the rest of the prompt.
const CODE: [(&str, bool); 4] =
    [("solution", true), ("completion", false), ("generation", false), ("code", true)];

/// Several samples in one row, with the field that each gets in its own.
const LISTS: [(&str, &str); 2] = [("code_list", "code"), ("completions", "completion")];

pub fn listing(row: &Row) -> String {
    let names: Vec<_> = row.names().filter(|name| row.has(name)).take(12).map(quote).collect();
    if names.is_empty() { "empty fields".into() } else { names.join(", ") }
}

/// The same for 2, 2.0, "2" and EvalPlus's "Mbpp/2".
pub fn task(row: &Row) -> Result<String, InvalidRequest> {
    let Some(name) = IDS.into_iter().find(|name| row.has(name)) else {
        return match row.object("extra_info")?.as_ref().and_then(|info| info.raw("index")) {
            Some(index) => task(&Row::parse(&format!(r#"{{"id": {index}}}"#)).unwrap_or_default()),
            None => Err(invalid(format!("it has no `task_id`, but only {}; add one", listing(row)))),
        };
    };
    let raw = row.raw(name).unwrap_or_default();
    let id = if raw.parse::<f64>().is_ok() {
        raw.strip_suffix(".0").unwrap_or(raw).into()
    } else {
        row.text(name)?
    };
    if id.len() > MAX_ID {
        return Err(invalid(format!("`{name}` exceeds the limit of {MAX_ID} bytes; shorten it")));
    }
    Ok(id.strip_prefix("Mbpp/").unwrap_or(&id).into())
}

/// A sample's code, and whether it is a whole program.
pub fn code(sample: &Row) -> Result<(String, bool), InvalidRequest> {
    let (name, is_whole) = CODE.into_iter().find(|(name, _)| sample.has(name)).ok_or_else(|| {
        invalid(format!(
            "it has no `completion` or `solution`, but only {}; add one, even if it is empty",
            listing(sample)
        ))
    })?;
    // A dataset's own row has the reference under these names.
    let is_problem = ["test", "tests", "test_list", "input_output"].into_iter().any(|name| sample.has(name));
    let answer = ["completion", "generation", "response"].into_iter().find(|name| sample.has(name));
    if let (true, Some(other)) = (is_whole && is_problem, answer) {
        return Err(invalid(format!(
            "it has tests, `{name}` and `{other}`, so `{name}` may be the reference; keep only the model's code, as `completion` or `solution`"
        )));
    }
    Ok((sample.text(name)?, is_whole))
}

pub fn each_sample(mut row: Row, mut take: impl FnMut(&Row) -> anyhow::Result<()>) -> anyhow::Result<()> {
    let Some((list, name)) = LISTS.into_iter().find(|(list, _)| row.has(list)) else { return take(&row) };
    if let Some((other, _)) = CODE.into_iter().find(|(other, _)| row.has(other)) {
        return Err(invalid(format!("it has both `{list}` and `{other}`; keep one")).into());
    }
    let codes: Vec<String> = row.need(list)?;
    row.remove(list);
    // Copied into every row, these would make a small file a huge one.
    row.remove("output_list");
    row.remove("tokens_info");
    codes.into_iter().try_for_each(|code| {
        row.set(name, code);
        take(&row)
    })
}
