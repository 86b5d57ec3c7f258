//! Assigns duties to nodes by rendezvous hashing, which needs no election.

use sha2::{Digest, Sha256};

/// Returns the node that is in charge of `duty`. All who know the same `nodes` agree, and few duties move if one goes.
pub fn responsible_node<'a>(nodes: impl IntoIterator<Item = &'a String>, duty: &str) -> Option<&'a String> {
    nodes.into_iter().max_by_key(|node| Sha256::digest(format!("{node} {duty}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_duties_of_a_node_that_leaves_are_moved() {
        let nodes = ["a", "b", "c"].map(String::from);
        let moves = (0..300)
            .map(|duty| [&nodes[..], &nodes[..2]].map(|up| responsible_node(up, &duty.to_string()).unwrap()));
        let moved: Vec<_> = moves.filter(|[before, after]| before != after).collect();
        assert!((70..130).contains(&moved.len()) && moved.iter().all(|[before, _]| *before == "c"));
    }
}
