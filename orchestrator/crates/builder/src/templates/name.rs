//! A template's name and tag, and the image name that they stand for.

use std::fmt;

use flashpan_image::name::{DOCKER_HUB, Reference};
use flashpan_image::{BASE, shipped};
use flashpan_types::policy::{InvalidRequest, quote};

/// This is E2B's name for the tag of a name that has none.
pub const DEFAULT_TAG: &str = "default";
const MAX_NAME: usize = 128;

/// These pairs map E2B's template names to the images that Flashpan ships.
const ALIASES: [(&str, &str); 3] = [
    ("e2bdev/base", BASE),
    ("e2bdev/code-interpreter", "datascience"),
    ("code-interpreter-v1", "datascience"),
];

/// The API's paths have these words where a name could be.
const ROUTES: [&str; 2] = ["aliases", "tags"];

/// A `TemplateName` is the name of a template with one of its tags.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TemplateName {
    pub template: String,
    /// This is `None` for the default tag, which E2B calls `default` and Docker calls `latest`.
    pub tag: Option<String>,
}

fn invalid(message: String) -> InvalidRequest {
    InvalidRequest::new("invalid_name", message)
}

impl TemplateName {
    /// Parses `NAME` or `NAME:TAG`. As in E2B, the template's name is taken in lower case.
    pub fn parse(text: &str) -> Result<TemplateName, InvalidRequest> {
        let TemplateName { template, tag } = TemplateName::from_stored(text);
        let reference = template.to_lowercase().parse::<Reference>().ok().filter(|reference| {
            reference.registry == DOCKER_HUB && !template.contains([':', '@']) && template.len() <= MAX_NAME
        });
        let reference = reference.ok_or_else(|| {
            invalid(format!(
                "{} is no template name; write NAME or NAME:TAG, in at most {MAX_NAME} letters and digits joined by `-`, `_`, `.` or `/`",
                quote(text)
            ))
        })?;
        TemplateName { template: reference.to_string(), tag: None }
            .with_tag(tag.as_deref().unwrap_or(DEFAULT_TAG))
    }

    /// Splits a name from the image store's index, without validating it.
    pub fn from_stored(text: &str) -> TemplateName {
        match text.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')) {
            Some((template, tag)) => TemplateName { template: template.into(), tag: Some(tag.into()) },
            None => TemplateName { template: text.into(), tag: None },
        }
    }

    /// Returns the same template's name with another tag.
    pub fn with_tag(&self, tag: &str) -> Result<TemplateName, InvalidRequest> {
        if tag.contains(['/', '@']) || format!("a:{tag}").parse::<Reference>().is_err() {
            return Err(invalid(format!("{} is no tag; use letters, digits, `_`, `.` and `-`", quote(tag))));
        }
        let tag = Some(tag.to_owned()).filter(|tag| tag != DEFAULT_TAG && tag != "latest");
        Ok(TemplateName { template: self.template.clone(), tag })
    }

    /// Returns the tag as E2B writes it.
    pub fn tag(&self) -> &str {
        self.tag.as_deref().unwrap_or(DEFAULT_TAG)
    }

    /// Returns the shipped image that this name stands for, whatever its tag.
    pub fn alias(&self) -> Option<&'static str> {
        ALIASES.iter().find(|(alias, _)| *alias == self.template).map(|(_, image)| *image)
    }

    /// Returns whether no owner may take this name. A name is looked up before a digest, so a name that looks like a
    /// digest could stand in for that image.
    pub fn is_reserved(&self) -> bool {
        let text = self.template.as_str();
        let is_like_digest = text.len() >= 12 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_like_digest
            || self.alias().is_some()
            || shipped::find(text).is_some()
            || ROUTES.contains(&text)
            || text == "sha256"
    }
}

impl fmt::Display for TemplateName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.template)?;
        if let Some(tag) = &self.tag {
            write!(out, ":{tag}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_shown_as_the_store_spells_it() {
        for (text, shown) in [
            ("App", "app"),
            ("app:default", "app"),
            ("app:latest", "app"),
            ("team/app:V1", "team/app:V1"),
            ("docker.io/library/app", "app"),
        ] {
            assert_eq!(TemplateName::parse(text).unwrap().to_string(), shown);
        }
    }

    #[test]
    fn a_registry_a_digest_or_a_path_is_no_name() {
        let pinned = format!("app@sha256:{}", "0".repeat(64));
        for text in ["", ":v1", "app:", "a:b:c", "ghcr.io/app", "../app", "a:1/b", &pinned] {
            TemplateName::parse(text).unwrap_err();
        }
    }
}
