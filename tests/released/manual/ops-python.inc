torch.ops.load_library("libhearth_ops.so")
plan = torch.ops.hearth.graph_plan(edge_index, num_nodes, num_nodes)
out = torch.ops.hearth.gat_aggregate(x, score_src, score_dst, plan)
