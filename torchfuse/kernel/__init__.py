"""From a partition to sections: loop axes and one scalar dataflow graph, for any target."""
