//! One JSON object of a dataset or of a results file.

use std::borrow::Cow;
use std::fmt;

use flashpan_types::policy::InvalidRequest;
use serde::Serialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::error::invalid_field;
use crate::json::{describe_error, non_finite_as_null, parse_lenient, split_items};

/// A `Row` is a JSON object whose values are kept as text, so that its fields, their order and their long numbers come
/// back as they went in. Its getters treat a field that is null as absent, and one that is `NaN`, which is how pandas
/// writes a missing value.
#[derive(Debug, Clone, Default)]
pub struct Row {
    fields: Vec<Field>,
}

#[derive(Debug, Clone)]
struct Field {
    name: String,
    json: String,
}

impl Row {
    /// Parses the text of one JSON object.
    pub fn parse(text: &str) -> serde_json::Result<Row> {
        parse_lenient::<IgnoredAny>(text)?;
        if !text.trim_start().starts_with('{') {
            return Err(serde::de::Error::custom("it is no object"));
        }
        let mut fields = Vec::new();
        for name_and_value in split_items(text).chunks_exact(2) {
            fields.push(Field {
                name: parse_lenient(name_and_value[0])?,
                json: on_one_line(name_and_value[1]),
            });
        }
        Ok(Row { fields })
    }

    /// Returns a field's value as JSON text. If the name is repeated, the last value counts.
    pub fn raw(&self, name: &str) -> Option<&str> {
        let field = self.fields.iter().rfind(|field| field.name == name)?;
        (field.json != "null" && field.json != "NaN").then_some(&field.json)
    }

    /// Returns roughly how many bytes the row's text has.
    pub fn approximate_bytes(&self) -> usize {
        self.fields.iter().map(|field| field.name.len() + field.json.len()).sum()
    }

    /// Says whether the row has this field.
    pub fn has(&self, name: &str) -> bool {
        self.raw(name).is_some()
    }

    /// Says whether the row has this field, even as null.
    pub fn has_name(&self, name: &str) -> bool {
        self.names().any(|own| own == name)
    }

    /// Returns the names of all fields in order, including the ones that are null.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().map(|field| field.name.as_str())
    }

    /// Deserialises a field, if the row has it.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, InvalidRequest> {
        let Some(json) = self.raw(name) else { return Ok(None) };
        // pandas writes whole numbers as floats once their column has a gap.
        let json = json.strip_suffix(".0").unwrap_or(json);
        parse_lenient(json).map(Some).map_err(|error| malformed_field(name, &error))
    }

    /// Does as [`Row::get`] for a value that is no text, and that a table may hold as JSON in a string.
    pub(crate) fn get_unquoted<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, InvalidRequest> {
        let Some(json) = self.raw_unquoted(name) else { return Ok(None) };
        let json = json.strip_suffix(".0").unwrap_or(&json);
        parse_lenient(json).map_err(|error| malformed_field(name, &error))
    }

    /// Does as [`Row::raw`], but if the field is a string that holds JSON, returns that.
    pub(crate) fn raw_unquoted(&self, name: &str) -> Option<Cow<'_, str>> {
        let json = self.raw(name)?;
        let text = json.starts_with('"').then(|| parse_lenient::<String>(json).ok()).flatten();
        let inner = text.filter(|text| parse_lenient::<IgnoredAny>(text).is_ok());
        Some(inner.map_or(Cow::Borrowed(json), |text| Cow::Owned(text.trim().into())))
    }

    /// Deserialises a field that the row must have.
    pub fn require<T: DeserializeOwned>(&self, name: &str) -> Result<T, InvalidRequest> {
        self.get(name)?.ok_or_else(|| invalid_field(format!("`{name}` is missing or null; add it")))
    }

    /// Returns a field that is a string, or the empty string if the row lacks the field.
    pub fn text(&self, name: &str) -> Result<String, InvalidRequest> {
        self.get(name).map(Option::unwrap_or_default)
    }

    /// Returns a field that is an object, or that is a string holding an object, as datasets often have it.
    pub fn object(&self, name: &str) -> Result<Option<Row>, InvalidRequest> {
        let Some(json) = self.raw(name) else { return Ok(None) };
        let text = if json.starts_with('"') { Cow::Owned(self.text(name)?) } else { Cow::Borrowed(json) };
        Row::parse(&text).map(Some).map_err(|error| malformed_field(name, &error))
    }

    /// Removes a field, if the row has it.
    pub fn remove(&mut self, name: &str) {
        self.fields.retain(|field| field.name != name);
    }

    /// Appends a field, replacing any of the same name.
    pub fn set(&mut self, name: &str, value: impl Serialize) {
        self.set_json(name, serde_json::to_string(&value).expect("results hold only plain data"));
    }

    /// Appends a field whose value is JSON on one line, replacing any of the same name.
    pub(crate) fn set_json(&mut self, name: &str, json: String) {
        self.remove(name);
        self.fields.push(Field { name: name.into(), json });
    }

    /// Puts null in place of each `NaN` and `Infinity`, at any depth, so that every parser of JSON accepts the row.
    pub(crate) fn replace_non_finite_numbers(&mut self) {
        for field in &mut self.fields {
            if let Cow::Owned(json) = non_finite_as_null(&field.json) {
                field.json = json;
            }
        }
    }

    /// Appends the fields of `other`, replacing any of the same names.
    pub fn merge(&mut self, other: Row) {
        for name in other.names() {
            self.remove(name);
        }
        self.fields.extend(other.fields);
    }
}

/// Removes a JSON value's line breaks. That is safe because no JSON string holds a raw one.
fn on_one_line(json: &str) -> String {
    if memchr::memchr2(b'\n', b'\r', json.as_bytes()).is_none() {
        return json.into();
    }
    json.split(['\n', '\r']).map(str::trim_ascii).collect()
}

/// Returns the error for a field whose JSON is not what it should be.
pub fn malformed_field(name: &str, error: &serde_json::Error) -> InvalidRequest {
    let fault = describe_error(error).replace("expected f64", "expected a number");
    let fault = fault.replace("expected u32", "expected a whole number");
    invalid_field(format!("in `{name}`: {fault}; correct that field"))
}

/// Writes the row as JSON, on one line.
impl fmt::Display for Row {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("{")?;
        for (index, Field { name, json }) in self.fields.iter().enumerate() {
            let separator = if index == 0 { "" } else { ", " };
            write!(out, "{separator}{}: {json}", serde_json::Value::from(name.as_str()))?;
        }
        out.write_str("}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_keeps_its_order_its_long_numbers_and_what_only_python_writes() {
        let text = r#"{"z": 100000000000000000001, "a": [NaN, -Infinity], "s": "\ud83d, \\ud83d: \ud83d\ude00 NaN"}"#;
        let row = Row::parse(text).unwrap();
        assert_eq!(row.to_string(), text);
        assert_eq!(row.text("s").unwrap(), "\u{fffd}, \\ud83d: 😀 NaN");
    }

    #[test]
    fn what_pandas_makes_of_a_column_with_gaps_is_understood() {
        let mut row = Row::parse(r#"{"a": NaN, "b": 512.0, "c": ["NaN", {"d": -Infinity}]}"#).unwrap();
        assert_eq!((row.get::<String>("a"), row.get::<u32>("b")), (Ok(None), Ok(Some(512))));
        row.replace_non_finite_numbers();
        assert_eq!(row.to_string(), r#"{"a": null, "b": 512.0, "c": ["NaN", {"d": null}]}"#);
    }

    #[test]
    fn a_surrogate_without_its_digits_is_not_repaired() {
        Row::parse(r#"{"a": "\uD8zz"}"#).unwrap_err();
        assert_eq!(Row::parse(r#"{"a": "\uD8aB"}"#).unwrap().text("a").unwrap(), "\u{fffd}");
    }
}
