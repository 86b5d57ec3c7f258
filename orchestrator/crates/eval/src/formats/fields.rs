//! Finds a row's task id and a sample's code, under the various names that datasets give them.

use flashpan_types::policy::{InvalidRequest, quote};

use crate::error::invalid_field;
use crate::row::Row;

const MAX_ID_BYTES: usize = 1024;

/// In each of these lists, the first field that a row has is the one that counts.
const ID_FIELDS: [&str; 5] = ["task_id", "question_id", "problem_id", "name", "id"];
const CODE_FIELDS: [&str; 4] = ["solution", "completion", "generation", "code"];

/// These code fields hold a whole program. The others continue the problem's prompt.
const WHOLE_PROGRAM_FIELDS: [&str; 2] = ["solution", "code"];

/// These fields hold several samples. Each is paired with the field that one of those samples gets in its own row.
const LIST_FIELDS: [(&str, &str); 2] = [("code_list", "code"), ("completions", "completion")];

/// A `SampleCode` is the code that a model wrote for one problem.
#[derive(Debug)]
pub struct SampleCode {
    pub text: String,
    /// If this is false, the code continues the problem's prompt.
    pub is_whole_program: bool,
}

/// Returns the names of a row's first few fields, for an error message.
pub fn list_field_names(row: &Row) -> String {
    let names: Vec<_> = row.names().filter(|name| row.has(name)).take(12).map(quote).collect();
    if names.is_empty() { "empty fields".into() } else { names.join(", ") }
}

/// Returns the id that matches a sample to its problem. It is the same for 2, 2.0, "2" and EvalPlus's "Mbpp/2".
pub fn task_id(row: &Row) -> Result<String, InvalidRequest> {
    let Some(name) = first_present(row, &ID_FIELDS) else {
        // verl's rows have their id in `extra_info.index`.
        return match row.object("extra_info")?.as_ref().and_then(|info| info.raw("index")) {
            Some(index) => task_id(&Row::parse(&format!(r#"{{"id": {index}}}"#)).unwrap_or_default()),
            None => Err(invalid_field(format!(
                "it has no `task_id`, but only {}; add one",
                list_field_names(row)
            ))),
        };
    };
    let json = row.raw(name).unwrap_or_default();
    let is_number = json.parse::<f64>().is_ok();
    let id = if is_number { json.strip_suffix(".0").unwrap_or(json).into() } else { row.text(name)? };
    if id.len() > MAX_ID_BYTES {
        return Err(invalid_field(format!("`{name}` exceeds the limit of {MAX_ID_BYTES} bytes; shorten it")));
    }
    Ok(id.strip_prefix("Mbpp/").unwrap_or(&id).into())
}

/// Returns the code in a sample's row.
pub fn sample_code(sample: &Row) -> Result<SampleCode, InvalidRequest> {
    let Some(name) = first_present(sample, &CODE_FIELDS) else {
        return Err(invalid_field(format!(
            "it has no `completion` or `solution`, but only {}; add one, even if it is empty",
            list_field_names(sample)
        )));
    };
    let is_whole_program = WHOLE_PROGRAM_FIELDS.contains(&name);
    // A row that was copied from the dataset has the reference solution under a whole program's name.
    if is_whole_program
        && first_present(sample, &["test", "tests", "test_list", "input_output"]).is_some()
        && let Some(other) = first_present(sample, &["completion", "generation", "response"])
    {
        return Err(invalid_field(format!(
            "it has tests, `{name}` and `{other}`, so `{name}` may be the reference; keep only the model's code, as `completion` or `solution`"
        )));
    }
    Ok(SampleCode { text: sample.text(name)?, is_whole_program })
}

/// Calls `visit` with `row` itself or, if the row holds a list of samples, with a row for each of them.
pub fn for_each_sample(
    mut row: Row,
    mut visit: impl FnMut(&Row) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    let Some((list, code_field)) = LIST_FIELDS.into_iter().find(|(list, _)| row.has(list)) else {
        return visit(&row);
    };
    if let Some(other) = first_present(&row, &CODE_FIELDS) {
        return Err(invalid_field(format!("it has both `{list}` and `{other}`; keep one")).into());
    }
    let codes: Vec<String> = row.require(list)?;
    row.remove(list);
    // If these were copied into every sample's row, they would make a small file a huge one.
    row.remove("output_list");
    row.remove("tokens_info");
    for code in codes {
        row.set(code_field, code);
        visit(&row)?;
    }
    Ok(())
}

fn first_present(row: &Row, names: &[&'static str]) -> Option<&'static str> {
    names.iter().copied().find(|name| row.has(name))
}
