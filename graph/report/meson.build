layer_sources += files('memory_usage.cc', 'plan_svg.cc', 'report.cc', 'report_json.cc', 'transfer_report.cc')
